#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "tiercel/core/json_object.h"
#include "tiercel/model/rotary_config.h"

namespace tiercel {

/// The parameters of a rotation, with what config.json may also give outside them.
struct RopeInputs {
  JsonObject parameters;
  double theta = 0;
  double share = 1;
  int64_t head_dim = 0;
  int64_t max_positions = 0;
  int64_t original_positions = 0;  ///< That the model had before its context was extended.

  int64_t columns() const { return static_cast<int64_t>(static_cast<double>(head_dim) * share); }
};

/// A value of `rope_type`.
struct RopeType {
  std::string_view name;
  RotaryConfig (*read)(const RopeInputs& inputs);
  std::vector<std::string_view> keys;  ///< Of its own, among the parameters.
};

inline constexpr std::string_view kOriginalPositionsKey = "original_max_position_embeddings";

inline std::string_view rope_type_key(const JsonObject& parameters) {
  return parameters.has("rope_type") ? "rope_type" : "type";
}

const std::vector<RopeType>& rope_types();

/// How much YaRN scales queries and keys for a context that is longer by `factor`.
double yarn_growth(double factor, double weight);

}  // namespace tiercel
