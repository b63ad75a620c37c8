#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "tiercel/model/weights/weights.h"

namespace tiercel {

inline constexpr std::string_view kAdapterConfigName = "adapter_config.json";
inline constexpr std::string_view kAdapterFileName = "adapter_model.safetensors";

/// What peft's adapter_config.json says.
struct AdapterConfig {
  BaseModel base;
  LoraConfig lora;  ///< Without targets and tokens, which depend on the model.
  double dropout = 0;
};

/// Throws a UserError that names any setting which makes more of the adapter than plain LoRA and
/// trained tokens.
AdapterConfig read_adapter_config(const std::filesystem::path& folder);

/// Throws a UserError unless they fit `model`.
TrainedTokens read_trained_tokens(const std::filesystem::path& folder, const ModelConfig& model);

/// What `rank_pattern` and `alpha_pattern` give stacks of experts, by their modules.
struct StackSettings {
  std::map<std::string, int64_t> ranks;
  std::map<std::string, double> alphas;

  /// `usual`, with what this module has instead.
  LoraConfig of(const std::string& module, const LoraConfig& usual) const;
};

/// Throws a UserError for a pattern that picks anything else, and for `target_parameters` in a
/// model without experts.
StackSettings read_stack_settings(const std::filesystem::path& folder, const ModelConfig& model);

/// The targets of an adapter_config.json that Tiercel wrote.
LoraTargets read_exported_targets(const std::filesystem::path& folder, const ModelConfig& model);

/// The text of adapter_config.json for `config.lora`.
std::string exported_adapter_config(const ModelConfig& config, const BaseModel& base);

}  // namespace tiercel
