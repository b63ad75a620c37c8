#include "tiercel/model/weights/adapter_config.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "tiercel/core/json_object.h"
#include "tiercel/model/ends.h"
#include "tiercel/model/lora.h"

namespace tiercel {
namespace {

constexpr std::string_view kNotImplemented =
    "which is not implemented. Merge the adapter in peft with merge_and_unload, and give Tiercel "
    "that model.";

constexpr const char* kTokensKey = "trainable_token_indices";
constexpr const char* kParametersKey = "target_parameters";
constexpr const char* kRanksKey = "rank_pattern";
constexpr const char* kAlphasKey = "alpha_pattern";

constexpr auto kReadKeys = std::to_array<std::string_view>(
    {"peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha",
     "use_rslora", "lora_dropout", "bias", "init_lora_weights", kTokensKey, kParametersKey,
     kRanksKey, kAlphasKey});

/// These say which modules have tensors, or matter only beside a setting that is refused. Every
/// other key must be unset, so that what a later peft adds is refused too.
constexpr auto kHarmlessKeys = std::to_array<std::string_view>(
    {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out",
     "auto_mapping", "peft_version", "inference_mode", "runtime_config", "ensure_weight_tying",
     "megatron_core", "qalora_group_size", "eva_config", "corda_config", "loftq_config"});

/// The others, such as PiSSA and LoftQ, change the base model too.
constexpr auto kPlainStarts = std::to_array<std::string_view>({"gaussian", "eva", "orthogonal"});

bool is_among(std::span<const std::string_view> names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

void refuse_unimplemented(const JsonObject& settings) {
  if (settings.text("peft_type", "") != "LORA") {
    settings.refuse("peft_type", "but Tiercel reads only adapters of the type LORA.");
  }
  if (settings.text("task_type", "CAUSAL_LM") != "CAUSAL_LM") {
    settings.refuse("task_type", "but Tiercel reads only adapters for CAUSAL_LM.");
  }
  if (settings.text("bias", "none") != "none") settings.refuse("bias", kNotImplemented);
  constexpr const char* kStart = "init_lora_weights";
  if (settings.has(kStart) && !settings.value()[kStart].is_boolean() &&
      !is_among(kPlainStarts, settings.text(kStart))) {
    settings.refuse(kStart, kNotImplemented);
  }
  for (const std::string& key : settings.keys()) {
    if (settings.is_set(key) && !is_among(kReadKeys, key) && !is_among(kHarmlessKeys, key)) {
      settings.refuse(key, kNotImplemented);
    }
  }
}

std::vector<int64_t> read_ids(const JsonObject& settings, std::string_view key) {
  std::vector<int64_t> ids = settings.sizes(key);
  if (std::set(ids.begin(), ids.end()).size() < ids.size()) {
    settings.refuse(key, "but must name each token once.");
  }
  return ids;
}

/// A list is for the embedding, and an object has a list for each module.
TrainedTokens read_token_lists(const JsonObject& settings, const ModelConfig& model) {
  if (!settings.is_set(kTokensKey)) return {};
  if (!settings.value()[kTokensKey].is_object()) return {read_ids(settings, kTokensKey)};
  const JsonObject modules = settings.object(kTokensKey);
  TrainedTokens tokens;
  for (const std::string& name : modules.keys()) {
    const bool is_head = names_module(kPyTorchHead, name) || name == model.head.module;
    if (!is_head && !names_module(model.embedding.tokens, name))
      modules.refuse(name, kNotImplemented);
    (is_head ? tokens.head : tokens.embedding) = read_ids(modules, name);
  }
  return tokens;
}

/// The modules that a key of one of the two patterns picks, which must all be stacks of experts.
/// Of a regular expression, it understands an opening .* and escaped dots, as peft writes them.
std::vector<std::string> stacks_picked(const JsonObject& settings, const char* key,
                                       std::string pattern, const ModelConfig& model) {
  std::erase(pattern, '\\');
  if (pattern.starts_with(".*")) pattern.erase(0, pattern.starts_with(".*.") ? 3 : 2);
  std::vector<std::string> modules;
  for (const TensorSpec& matrix : adaptable_matrices_of(model)) {
    if (!names_module(pattern, matrix.module)) continue;
    if (matrix.experts == 0) settings.refuse(key, kNotImplemented);
    modules.push_back(matrix.module);
  }
  if (modules.empty()) settings.refuse(key, kNotImplemented);
  return modules;
}

nlohmann::json exported_tokens(const ModelConfig& config) {
  if (config.lora.tokens.head.empty()) return config.lora.tokens.embedding;
  nlohmann::json modules;
  for (const TensorSpec& rows : trained_tensors_of(config)) {
    if (rows.id.factor != Factor::token_rows) continue;
    for (const int64_t id : trained_tokens_of(config, rows.id)) modules[rows.module].push_back(id);
  }
  return modules;
}

}  // namespace

AdapterConfig read_adapter_config(const std::filesystem::path& folder) {
  const JsonObject settings = JsonObject::read(folder / kAdapterConfigName);
  refuse_unimplemented(settings);
  // Absent keys have the defaults of peft.
  return {.base = {settings.text("base_model_name_or_path", ""), settings.text("revision", "")},
          .lora = {.rank = settings.integer("r", 1, kMostLoraRank, 8),
                   .alpha = settings.number("lora_alpha", 0, kMostLoraAlpha, 8),
                   .rank_stabilized = settings.flag("use_rslora", false)},
          .dropout = settings.number("lora_dropout", 0, 1, 0)};
}

TrainedTokens read_trained_tokens(const std::filesystem::path& folder, const ModelConfig& model) {
  const std::string file = folder / kAdapterConfigName;
  TrainedTokens tokens = read_token_lists(JsonObject::read(file), model);
  if (model.tied_embeddings && !tokens.head.empty()) {
    if (tokens.head != tokens.embedding) {
      throw UserError(
          "{}: `trainable_token_indices` gives the head other tokens than the embedding, which "
          "this model ties to it. Train the adapter in peft with one list for both.",
          file);
    }
    tokens.head.clear();
  }
  for (const auto* ids : {&tokens.embedding, &tokens.head}) {
    for (const int64_t id : *ids) {
      if (id < model.vocabulary) continue;
      throw UserError(
          "{}: `trainable_token_indices` has the id {}, but the base model has {} tokens. Check "
          "the base model. If it was resized, merge the adapter in peft, and give Tiercel that.",
          file, id, model.vocabulary);
    }
  }
  return tokens;
}

LoraConfig StackSettings::of(const std::string& module, const LoraConfig& usual) const {
  return {.rank = ranks.contains(module) ? ranks.at(module) : usual.rank,
          .alpha = alphas.contains(module) ? alphas.at(module) : usual.alpha,
          .rank_stabilized = usual.rank_stabilized};
}

StackSettings read_stack_settings(const std::filesystem::path& folder, const ModelConfig& model) {
  const JsonObject settings = JsonObject::read(folder / kAdapterConfigName);
  if (settings.is_set(kParametersKey) && !has_experts(model)) {
    settings.refuse(kParametersKey, kNotImplemented);
  }
  // Another alpha is applied as a multiple of the usual one.
  if (settings.is_set(kAlphasKey) && read_adapter_config(folder).lora.alpha == 0) {
    settings.refuse(kAlphasKey, kNotImplemented);
  }
  StackSettings stacks;
  for (const char* key : {kRanksKey, kAlphasKey}) {
    if (!settings.is_set(key)) continue;
    const JsonObject patterns = settings.object(key);
    // The first that picks a module holds. peft saves them in this order.
    for (const std::string& pattern : patterns.keys()) {
      for (const std::string& module : stacks_picked(settings, key, pattern, model)) {
        if (key == kRanksKey) {
          stacks.ranks.emplace(module, patterns.integer(pattern, 1, kMostLoraRank));
        } else {
          stacks.alphas.emplace(module, patterns.number(pattern, 0, kMostLoraAlpha));
        }
      }
    }
  }
  return stacks;
}

LoraTargets read_exported_targets(const std::filesystem::path& folder, const ModelConfig& model) {
  const JsonObject settings = JsonObject::read(folder / kAdapterConfigName);
  std::vector<std::string> names = settings.texts("target_modules");
  if (settings.has(kParametersKey)) {
    std::ranges::move(settings.texts(kParametersKey), std::back_inserter(names));
  }
  return choose_targets(model, names);
}

std::string exported_adapter_config(const ModelConfig& config, const BaseModel& base) {
  using Json = nlohmann::json;
  const LoraConfig& lora = config.lora;
  const auto whole_alpha = static_cast<int64_t>(lora.alpha);
  Json output;
  output["peft_type"] = "LORA";
  output["task_type"] = "CAUSAL_LM";
  output["base_model_name_or_path"] = base.name;
  output["revision"] = base.revision.empty() ? Json() : Json(base.revision);
  output["r"] = lora.rank;
  // Some readers insist on an integer.
  output["lora_alpha"] =
      static_cast<double>(whole_alpha) == lora.alpha ? Json(whole_alpha) : Json(lora.alpha);
  output["use_rslora"] = lora.rank_stabilized;
  output["lora_dropout"] = 0.0;
  const PeftTargets targets = peft_targets(config);
  output["target_modules"] = targets.modules;
  if (!targets.parameters.empty()) output[kParametersKey] = targets.parameters;
  // Without the key, a plain adapter also loads in versions of peft that do not know it.
  if (const Json tokens = exported_tokens(config); !tokens.empty()) output[kTokensKey] = tokens;
  output["fan_in_fan_out"] = std::ranges::any_of(
      adaptable_tensors_of(config, Adaptation::low_rank),
      [](const TensorSpec& matrix) { return matrix.transposed && matrix.experts == 0; });
  output["bias"] = "none";
  output["inference_mode"] = true;
  return output.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace tiercel
