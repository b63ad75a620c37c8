#include "tiercel/model/lora_targets.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "tiercel/core/error.h"
#include "tiercel/core/json_object.h"
#include "tiercel/model/lora.h"
#include "tiercel/model/module_names.h"

namespace tiercel {
namespace {

constexpr std::string_view kWeightEnding = ".weight";

bool is_router(const TensorSpec& matrix) {
  return matrix.adaptation == Adaptation::low_rank_if_named;
}

bool is_bare_parameter(const TensorSpec& matrix) { return matrix.experts > 0 || is_router(matrix); }

std::string parameter_name(const TensorSpec& matrix) {
  return matrix.experts > 0 ? matrix.module : matrix.module + std::string(kWeightEnding);
}

/// A matrix, and all that a user may call it. The last parts of each name will do.
struct Candidate {
  TensorSpec matrix;
  std::vector<std::string> names;

  bool answers_to(std::string_view name) const {
    if (name == "all-linear") return !is_router(matrix);
    return std::ranges::any_of(names, [&](const auto& own) { return names_module(name, own); });
  }
};

std::vector<std::string> names_of(const TensorSpec& matrix, const ModelConfig& config) {
  std::vector<std::string> names{matrix.module};
  if (!is_bare_parameter(matrix)) return names;
  const std::string released = released_name(parameter_name(matrix), config);
  names.emplace_back(released.ends_with(kWeightEnding) ? parent_of(released) : released);
  if (is_router(matrix)) {
    names.insert(names.end(), {parameter_name(matrix), "gate", "router"});
    return names;
  }
  const std::string_view experts = parent_of(matrix.module);
  names.emplace_back(experts);
  if (!matrix.of_one_expert.empty()) {
    names.push_back(fmt::format("{}.{}", experts, matrix.of_one_expert));
  }
  if (last_parts(matrix.module) == "gate_up_proj") {
    const bool is_gate = matrix.id.role == matrix.first_of_module;
    names.push_back(fmt::format("{}.{}_proj", experts, is_gate ? "gate" : "up"));
  }
  return names;
}

std::vector<Candidate> candidates_in(const ModelConfig& config) {
  std::vector<Candidate> candidates;
  for (const TensorSpec& matrix : adaptable_matrices_of(config)) {
    candidates.push_back({matrix, names_of(matrix, config)});
  }
  return candidates;
}

void add_once(std::vector<std::string>& names, std::string_view name) {
  if (std::ranges::find(names, name) == names.end()) names.emplace_back(name);
}

[[noreturn]] void refuse_target(std::span<const Candidate> candidates, const std::string& name) {
  std::vector<std::string> known;
  for (const auto& [matrix, names] : candidates) {
    if (matrix.experts > 0) add_once(known, last_parts(parent_of(matrix.module)));
    add_once(known, is_router(matrix) ? "router" : last_parts(matrix.module));
  }
  throw UserError(
      "--lora-targets: {} is not a projection in this model's layers. Choose among {}, or give "
      "all-linear.",
      printable(name), fmt::join(known, ", "));
}

void require_whole_modules(std::span<const Candidate> candidates, const LoraTargets& targets) {
  for (const auto& [matrix, names] : candidates) {
    if (targets.contains({matrix.id.layer, matrix.id.role}) ==
        targets.contains({matrix.id.layer, matrix.first_of_module})) {
      continue;
    }
    throw UserError(
        "--lora-targets names only a part of {}. The routed experts' gate and up projections "
        "share one adapter, as in peft, so name both, or gate_up_proj. To leave these experts "
        "out, give more of a name, such as mlp.up_proj.",
        matrix.module);
  }
}

std::vector<std::string> joined(PeftTargets targets) {
  std::ranges::move(targets.parameters, std::back_inserter(targets.modules));
  return std::move(targets.modules);
}

}  // namespace

LoraTargets choose_targets(const ModelConfig& config, std::span<const std::string> names) {
  const std::vector<Candidate> candidates = candidates_in(config);
  LoraTargets targets;
  for (const std::string& name : names) {
    bool found = false;
    for (const Candidate& candidate : candidates) {
      if (!candidate.answers_to(name)) continue;
      targets.emplace(candidate.matrix.id.layer, candidate.matrix.id.role);
      found = true;
    }
    if (!found) refuse_target(candidates, name);
  }
  require_whole_modules(candidates, targets);
  return targets;
}

PeftTargets peft_targets(const ModelConfig& config) {
  const std::vector<Candidate> candidates = candidates_in(config);
  // peft would take a bare gate_proj for the routed experts' too, and give them twice the rank.
  const auto is_ambiguous = [&](std::string_view name) {
    return std::ranges::any_of(candidates, [&](const Candidate& other) {
      return is_bare_parameter(other.matrix) && other.answers_to(name);
    });
  };
  PeftTargets whole;
  PeftTargets brief;
  for (const auto& [matrix, names] : candidates) {
    if (!is_adapted(config, matrix.id) || matrix.id.role != matrix.first_of_module) continue;
    if (is_bare_parameter(matrix)) {
      whole.parameters.push_back(parameter_name(matrix));
      add_once(brief.parameters, last_parts(whole.parameters.back(), is_router(matrix) ? 3 : 2));
    } else {
      whole.modules.push_back(matrix.module);
      add_once(brief.modules,
               last_parts(matrix.module, is_ambiguous(last_parts(matrix.module)) ? 2 : 1));
    }
  }
  // A name such as q_proj would pick modules of the towers too.
  const bool will_do =
      !config.wrapper && choose_targets(config, joined(brief)) == config.lora.targets;
  return will_do ? brief : whole;
}

std::vector<std::string> target_names(const ModelConfig& config) {
  return joined(peft_targets(config));
}

}  // namespace tiercel
