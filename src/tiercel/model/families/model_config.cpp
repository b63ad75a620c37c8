#include "tiercel/model/families/model_config.h"

#include <strings.h>

#include <array>

#include "tiercel/core/error.h"
#include "tiercel/model/families/families.h"

namespace tiercel {
namespace {

struct Family {
  std::string_view model_type;
  std::string_view architecture;
  ModelConfig (*configure)(const JsonObject& settings);
};

#define TIERCEL_LIST_FAMILY(type, architecture) Family{#type, architecture, configure_##type},
constexpr std::array kFamilies{TIERCEL_FAMILIES(TIERCEL_LIST_FAMILY)};
#undef TIERCEL_LIST_FAMILY

struct Unimplemented {
  std::string_view key;
  std::string_view remedy;
};

/// Settings of any family that must be absent, null, false or empty.
constexpr auto kUnimplemented = std::to_array<Unimplemented>({
    {"quantization_config", "Use the model's unquantized weights."},
    {"auto_map", "Tiercel runs no code from a model; remove the key if the model needs none."},
    {"add_cross_attention", "Use a decoder-only model."},
    {"is_encoder_decoder", "Use a decoder-only model."},
    {"use_bidirectional_attention", "Use a model with causal attention."},
    {"pruned_heads", "Use the model as it was before pruning."},
    {"per_layer_config", "Use a model whose layers are alike."},
    {"rope_interleaved", "Convert the weights to the layout of transformers."},
    {"transformers_weights", "Name the weights model.safetensors, and remove the key."},
    {"configuration_files", "Put the settings in config.json itself, and remove the key."},
});

JsonObject read_settings(const std::filesystem::path& folder) {
  std::error_code unreadable;
  if (std::filesystem::exists(folder / "config.json", unreadable) || unreadable) {
    return JsonObject::read(folder / "config.json");
  }
  if (std::filesystem::exists(folder / "adapter_config.json", unreadable)) {
    throw UserError("{} holds an adapter and no config.json. Run `tiercel merge` on it first.",
                    folder.string());
  }
  throw UserError("{} has no config.json. Name a folder that holds a Hugging Face model.",
                  folder.string());
}

const Family& choose_family(const JsonObject& settings) {
  const std::string model_type = settings.text("model_type", "");
  std::string known;
  for (const Family& family : kFamilies) {
    if (family.model_type == model_type) return family;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", family.model_type);
  }
  settings.refuse("model_type", fmt::format("but must be one that Tiercel implements: {}.", known));
}

void refuse_unimplemented(const JsonObject& settings, const Family& family) {
  for (const auto& [key, remedy] : kUnimplemented) {
    if (settings.is_set(key)) {
      settings.refuse(key, fmt::format("which is not implemented. {}", remedy));
    }
  }
  if (!settings.flag("is_causal", true)) {
    settings.refuse("is_causal", "which is not implemented. Use a model with causal attention.");
  }
  if (!settings.has("architectures")) return;
  const std::string wanted(family.architecture);
  for (const std::string& name : settings.texts("architectures")) {
    // The first Llamas were saved as LLaMAForCausalLM.
    if (strcasecmp(name.c_str(), wanted.c_str()) != 0) {
      settings.refuse(
          "architectures",
          fmt::format("but only causal language models are trained. Use a {}.", wanted));
    }
  }
}

}  // namespace

ModelConfig read_model_config(const std::filesystem::path& folder) {
  const JsonObject settings = read_settings(folder);
  const Family& family = choose_family(settings);
  refuse_unimplemented(settings, family);
  ModelConfig config = family.configure(settings);
  config.family = family.model_type;
  config.architecture = family.architecture;
  if (settings.is_set("initializer_range")) {
    config.initializer_range = static_cast<float>(settings.number("initializer_range", 0, 1e3));
  }
  return config;
}

}  // namespace tiercel
