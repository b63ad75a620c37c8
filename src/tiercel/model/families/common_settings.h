#pragma once

#include <functional>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "tiercel/core/json_object.h"
#include "tiercel/model/config.h"

// Settings that many families spell alike, and the limits on them.

namespace tiercel {

inline constexpr int64_t kMaxLayers = 1024;
inline constexpr int64_t kMaxHeads = 4096;
inline constexpr int64_t kMaxWidth = int64_t{1} << 20;
inline constexpr int64_t kMaxVocabulary = int64_t{1} << 24;
inline constexpr int64_t kMaxPositions = int64_t{1} << 30;

ActivationKind read_activation(const JsonObject& settings, std::string_view key,
                               std::string_view fallback);

/// A positive factor, which is 1 if the key is absent.
float read_multiplier(const JsonObject& settings, std::string_view key);

/// The one of two names for a setting that the file uses. Refuses it if they disagree.
std::string_view choose_alias(const JsonObject& settings, std::string_view key,
                              std::string_view alias);

void warn_of_dropout(const JsonObject& settings, std::initializer_list<std::string_view> keys,
                     double fallback, ModelConfig& model);

/// hidden / heads. Refuses `heads_key` if that is not whole.
int64_t even_head_width(const JsonObject& settings, std::string_view heads_key, int64_t hidden,
                        int64_t heads);

double usual_attention_scale(int64_t head_dim);

/// `sliding_window`, which is `fallback` if it is absent. Null turns it off, and gives 0.
int64_t read_window(const JsonObject& settings, int64_t fallback);

using LayerRule = std::function<bool(int layer)>;

/// Holds for all layers but the last of each `interval`.
LayerRule all_but_every(int64_t interval);

/// Whether each layer is of this `kind` and not of full attention. `layer_types` says so, or else
/// `is_of_kind` does.
std::vector<bool> place_layers(const JsonObject& settings, int layers, std::string_view kind,
                               const LayerRule& is_of_kind);

/// Each layer's window, or 0. `layer_types` says which layers have `window`, or else `slides` does.
std::vector<int64_t> place_windows(const JsonObject& settings, int layers, int64_t window,
                                   const LayerRule& slides);

}  // namespace tiercel
