#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "tiercel/core/json_object.h"
#include "tiercel/model/config.h"
#include "tiercel/model/rotary_config.h"

namespace tiercel {

/// What absent keys mean for rotary positions, and how older files of a family name them.
struct RopeDefaults {
  double theta = 10000;
  std::string_view theta_key = "rope_theta";  ///< At the top level, like `share_key`.
  /// The share of a head that turns. Only for families that can turn less than all of it.
  std::optional<double> share;
  std::string_view share_key = "partial_rotary_factor";
  std::string_view parameters = "{}";  ///< As JSON.
  /// Unless it is 0, the top-level `original_max_position_embeddings`, which wins even if absent.
  int64_t original_positions = 0;
  bool only_longrope = false;  ///< No other scaling is known, and "su" and "yarn" mean this one.
  bool grows_queries = false;  ///< By `llama_4_scaling_beta`, which the parameters must have.
};

/// Reads `rope_scaling` or `rope_parameters`, and the top-level keys. Where they disagree, chooses
/// as `transformers` 5 does. Updates `model.spelled_out`, and `model.max_positions` if the rotation
/// stretches to any length.
RotaryConfig read_rotary(const JsonObject& settings, const RopeDefaults& defaults, int64_t head_dim,
                         ModelConfig& model);

/// What YaRN's `mscale_all_dim` multiplies the scores of latent attention by, beside its effect on
/// the rotation.
double read_score_growth(const JsonObject& settings);

/// From the parameters of one kind of layer, such as `rope_parameters.sliding_attention`. Spells
/// nothing out.
RotaryConfig read_rotary_parameters(const JsonObject& settings, const JsonObject& parameters,
                                    const RopeDefaults& defaults, int64_t head_dim,
                                    ModelConfig& model);

}  // namespace tiercel
