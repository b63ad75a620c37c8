#include "tiercel/model/lora.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "tiercel/model/json_object.h"
#include "tiercel/model/weights/layout.h"

namespace tiercel {
namespace {

constexpr std::array kProjections{Role::query, Role::key, Role::value, Role::attention_output,
                                  Role::gate,  Role::up,  Role::down};

std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

void add_once(std::vector<std::string>& names, const std::string& name) {
  if (std::ranges::find(names, name) == names.end()) names.push_back(name);
}

[[noreturn]] void refuse_target(const ModelConfig& config, const std::string& name) {
  std::vector<std::string> known;
  for (const TensorId matrix : projections_of(config)) {
    add_once(known, last_part(module_name(config, matrix)));
  }
  throw UserError(
      "--lora-targets: {} is not a projection in this model's layers. Choose among {}, or give "
      "all-linear.",
      printable(name), fmt::join(known, ", "));
}

}  // namespace

bool is_adapted(const ModelConfig& config, TensorId tensor) {
  return !tensor.bias && config.lora.targets.contains({tensor.layer, tensor.role});
}

TensorId factor_of(const ModelConfig& config, TensorId matrix, Factor factor) {
  if (factor == Factor::a) matrix.role = first_role_of_module(config, matrix.role);
  matrix.factor = factor;
  return matrix;
}

std::vector<TensorId> all_tensors_of(const ModelConfig& config) {
  std::vector<TensorId> tensors = tensors_of(config);
  for (const auto& [layer, role] : config.lora.targets) {
    const TensorId a = factor_of(config, {role, layer}, Factor::a);
    if (a.role == role) tensors.push_back(a);
    tensors.push_back(factor_of(config, {role, layer}, Factor::b));
  }
  for (const Role role : {Role::token_embedding, Role::head}) {
    if (trained_tokens_of(config, role).empty()) continue;
    tensors.push_back({.role = role, .factor = Factor::token_rows});
  }
  return tensors;
}

std::vector<TensorId> trained_tensors_of(const ModelConfig& config) {
  std::vector<TensorId> tensors = all_tensors_of(config);
  if (config.frozen) {
    std::erase_if(tensors, [](TensorId tensor) { return tensor.factor == Factor::none; });
  }
  return tensors;
}

int64_t trained_parameter_count(const ModelConfig& config) {
  return value_count(config, trained_tensors_of(config));
}

int64_t adapter_parameter_count(const ModelConfig& config) {
  return value_count(config, all_tensors_of(config)) - parameter_count(config);
}

std::vector<TensorId> projections_of(const ModelConfig& config) {
  std::vector<TensorId> matrices = tensors_of(config);
  std::erase_if(matrices, [](TensorId tensor) {
    return tensor.bias || std::ranges::find(kProjections, tensor.role) == kProjections.end();
  });
  return matrices;
}

LoraTargets choose_targets(const ModelConfig& config, std::span<const std::string> names) {
  const std::vector<TensorId> matrices = projections_of(config);
  std::vector<std::string> modules;
  modules.reserve(matrices.size());
  for (const TensorId matrix : matrices) modules.push_back("." + module_name(config, matrix));
  LoraTargets targets;
  for (const std::string& name : names) {
    const std::string ending = "." + name;
    bool found = false;
    for (size_t index = 0; index < matrices.size(); ++index) {
      if (name != "all-linear" && !modules[index].ends_with(ending)) continue;
      targets.emplace(matrices[index].layer, matrices[index].role);
      found = true;
    }
    if (!found) refuse_target(config, name);
  }
  return targets;
}

std::vector<std::string> target_names(const ModelConfig& config) {
  std::vector<std::string> whole;
  std::vector<std::string> brief;
  for (const auto& [layer, role] : config.lora.targets) {
    if (first_role_of_module(config, role) != role) continue;
    whole.push_back(module_name(config, {role, layer}));
    add_once(brief, last_part(whole.back()));
  }
  return choose_targets(config, brief) == config.lora.targets ? brief : whole;
}

std::string describe(const LoraConfig& lora) {
  std::string text = fmt::format("rank {}, scale {}, targets", lora.rank, lora.scale());
  for (const auto& [layer, role] : lora.targets) {
    text += fmt::format(" {}.{}", layer, static_cast<int>(role));
  }
  return text;
}

}  // namespace tiercel
