#pragma once

#include <filesystem>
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

/// The text of adapter_config.json for `config.lora`.
std::string exported_adapter_config(const ModelConfig& config, const BaseModel& base);

}  // namespace tiercel
