#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "tiercel/core/json_object.h"

namespace tiercel {

/// Rotary positions, whichever way config.json spells them.
struct RopeSettings {
  std::string type = "default";  ///< Or "linear" or "llama3".
  double theta = 0;
  double factor = 1;
  // Only for "llama3".
  double low_frequency_factor = 0;
  double high_frequency_factor = 0;
  int64_t original_positions = 0;
};

/// Where the two spellings disagree, chooses as `transformers` 5 does.
RopeSettings read_rope(const JsonObject& settings, double default_theta, int64_t max_positions);

/// Keys for a saved config.json, from which `transformers` 4 and 5 read the same.
std::map<std::string, std::string> spell_out_rope(const JsonObject& settings,
                                                  const RopeSettings& rope);

/// Radians a position for each pair of a head.
std::vector<float> rope_frequencies(const RopeSettings& rope, int64_t head_dim);

}  // namespace tiercel
