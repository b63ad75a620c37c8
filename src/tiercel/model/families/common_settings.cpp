#include "tiercel/model/families/common_settings.h"

#include <fmt/core.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <string>

namespace tiercel {

ActivationKind read_activation(const JsonObject& settings, std::string_view key,
                               std::string_view fallback) {
  const std::string name = settings.text(key, fallback);
  if (name == "silu" || name == "swish") return ActivationKind::silu;
  if (name == "relu") return ActivationKind::relu;
  if (name == "gelu" || name == "gelu_python") return ActivationKind::gelu_erf;
  for (const char* alias :
       {"gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"}) {
    if (name == alias) return ActivationKind::gelu_tanh;
  }
  settings.refuse(key, "which is not implemented. Use a model with silu, gelu, gelu_new or relu.");
}

float read_multiplier(const JsonObject& settings, std::string_view key) {
  return static_cast<float>(settings.number(key, 1e-6, 1e6, 1));
}

std::string_view choose_alias(const JsonObject& settings, std::string_view key,
                              std::string_view alias) {
  if (alias.empty() || !settings.has(alias)) return key;
  if (settings.has(key) && settings.value().at(key) != settings.value().at(alias)) {
    settings.refuse(alias, fmt::format("but {} means the same, and differs. Remove one.", key));
  }
  return alias;
}

void warn_of_dropout(const JsonObject& settings, std::initializer_list<std::string_view> keys,
                     double fallback, ModelConfig& model) {
  std::string asked;
  for (const std::string_view key : keys) {
    const double rate = settings.number(key, 0, 1, fallback);
    if (rate > 0) asked += fmt::format("{}{} {}", asked.empty() ? "" : ", ", key, rate);
  }
  if (asked.empty()) return;
  model.warnings.push_back(
      fmt::format("the model asks for dropout ({}), which Tiercel does not apply", asked));
}

int64_t even_head_width(const JsonObject& settings, std::string_view heads_key, int64_t hidden,
                        int64_t heads) {
  if (hidden % heads != 0) {
    settings.refuse(heads_key,
                    fmt::format("but {} heads do not divide the hidden size, {}.", heads, hidden));
  }
  return hidden / heads;
}

double usual_attention_scale(int64_t head_dim) {
  return 1 / std::sqrt(static_cast<double>(head_dim));
}

int64_t read_window(const JsonObject& settings, int64_t fallback) {
  return settings.integer("sliding_window", 1, kMaxPositions,
                          settings.contains("sliding_window") ? 0 : fallback);
}

LayerRule all_but_every(int64_t interval) {
  return [interval](int layer) { return (layer + 1) % interval != 0; };
}

std::vector<bool> place_layers(const JsonObject& settings, int layers, std::string_view kind,
                               const LayerRule& is_of_kind) {
  std::vector<bool> places(layers);
  if (!settings.has("layer_types")) {
    for (int layer = 0; layer < layers; ++layer) places[layer] = is_of_kind(layer);
    return places;
  }
  const std::vector<std::string> types = settings.texts("layer_types");
  if (std::ssize(types) != layers) {
    settings.refuse("layer_types",
                    fmt::format("but must have an entry for each of {} layers.", layers));
  }
  for (int layer = 0; layer < layers; ++layer) {
    places[layer] = types[layer] == kind;
    if (places[layer] || types[layer] == "full_attention") continue;
    settings.refuse("layer_types",
                    fmt::format("and {} is not implemented. Use a model with full_attention or {}.",
                                printable(types[layer]), kind));
  }
  return places;
}

std::vector<int64_t> place_windows(const JsonObject& settings, int layers, int64_t window,
                                   const LayerRule& slides) {
  std::vector<int64_t> windows;
  for (const bool sliding : place_layers(settings, layers, "sliding_attention", slides)) {
    if (sliding && window == 0 && settings.has("layer_types")) {
      settings.refuse(
          "layer_types",
          "but the window is off. Set sliding_window, and in a Qwen also use_sliding_window.");
    }
    windows.push_back(sliding ? window : 0);
  }
  return windows;
}

}  // namespace tiercel
