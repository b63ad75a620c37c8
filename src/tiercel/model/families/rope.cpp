#include "tiercel/model/families/rope.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

namespace tiercel {
namespace {

constexpr double kMaxTheta = 1e30;
constexpr double kMinFactor = 1e-6;
constexpr double kMaxFactor = 1e6;

void refuse_partial_rotation(const JsonObject& settings) {
  if (settings.number("partial_rotary_factor", 0, 1, 1) != 1) {
    settings.refuse("partial_rotary_factor",
                    "which is not implemented. Use a model that rotates the whole head.");
  }
}

void refuse_unknown_keys(const JsonObject& scaling) {
  constexpr auto kKnown = std::to_array<std::string_view>(
      {"rope_type", "type", "rope_theta", "factor", "low_freq_factor", "high_freq_factor",
       "original_max_position_embeddings", "partial_rotary_factor"});
  for (const std::string& key : scaling.keys()) {
    if (scaling.has(key) && std::find(kKnown.begin(), kKnown.end(), key) == kKnown.end()) {
      scaling.refuse(key, "which is not implemented. Remove it if the model does not need it.");
    }
  }
}

void read_llama3(const JsonObject& settings, const JsonObject& scaling, int64_t max_positions,
                 RopeSettings& rope) {
  rope.low_frequency_factor = scaling.number("low_freq_factor", kMinFactor, kMaxFactor);
  rope.high_frequency_factor = scaling.number("high_freq_factor", kMinFactor, kMaxFactor);
  if (rope.high_frequency_factor < rope.low_frequency_factor) {
    scaling.refuse("high_freq_factor", "but must not be less than low_freq_factor.");
  }
  constexpr std::string_view kKey = "original_max_position_embeddings";
  rope.original_positions =
      (settings.has(kKey) ? settings : scaling).integer(kKey, 1, INT32_MAX, max_positions);
}

/// Long waves are slowed by the whole factor, short ones not at all, and those between in part.
float scale_like_llama3(const RopeSettings& rope, float frequency) {
  const auto factor = static_cast<float>(rope.factor);
  const auto positions = static_cast<double>(rope.original_positions);
  // PyTorch divides a number by a tensor through the tensor's reciprocal.
  const float wavelength = 1 / frequency * static_cast<float>(2 * std::numbers::pi);
  if (wavelength > static_cast<float>(positions / rope.low_frequency_factor)) {
    return frequency / factor;
  }
  if (wavelength <= static_cast<float>(positions / rope.high_frequency_factor)) return frequency;
  const float turns = 1 / wavelength * static_cast<float>(positions);
  const float kept = (turns - static_cast<float>(rope.low_frequency_factor)) /
                     static_cast<float>(rope.high_frequency_factor - rope.low_frequency_factor);
  return (1 - kept) * frequency / factor + kept * frequency;
}

}  // namespace

RopeSettings read_rope(const JsonObject& settings, double default_theta, int64_t max_positions) {
  RopeSettings rope;
  rope.theta = settings.number("rope_theta", 1, kMaxTheta, default_theta);
  refuse_partial_rotation(settings);
  const char* key = settings.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters";
  if (!settings.has(key)) return rope;

  const JsonObject scaling = settings.object(key);
  const char* type_key = scaling.has("rope_type") ? "rope_type" : "type";
  rope.type = scaling.text(type_key, rope.type);
  if (rope.type != "default" && rope.type != "linear" && rope.type != "llama3") {
    scaling.refuse(type_key,
                   "which is not implemented. Use a model with default, linear or llama3 scaling.");
  }
  refuse_unknown_keys(scaling);
  refuse_partial_rotation(scaling);
  rope.theta = scaling.number("rope_theta", 1, kMaxTheta, rope.theta);
  if (rope.type != "default") rope.factor = scaling.number("factor", kMinFactor, kMaxFactor);
  if (rope.type == "llama3") read_llama3(settings, scaling, max_positions, rope);
  return rope;
}

// Version 4 ignores `rope_parameters`, and would silently fall back to its default theta.
std::map<std::string, std::string> spell_out_rope(const JsonObject& settings,
                                                  const RopeSettings& rope) {
  nlohmann::json scaling = {{"rope_type", rope.type}};
  if (rope.type != "default") scaling["factor"] = rope.factor;
  if (rope.type == "llama3") {
    scaling["low_freq_factor"] = rope.low_frequency_factor;
    scaling["high_freq_factor"] = rope.high_frequency_factor;
    scaling["original_max_position_embeddings"] = rope.original_positions;
  }
  std::map<std::string, std::string> keys{
      {"rope_theta", nlohmann::json(rope.theta).dump()},
      {"rope_scaling", rope.type == "default" ? "null" : scaling.dump()}};
  scaling["rope_theta"] = rope.theta;
  if (settings.contains("rope_parameters")) keys["rope_parameters"] = scaling.dump();
  return keys;
}

// In fp32, step for step as the models were trained: a position multiplies any difference.
std::vector<float> rope_frequencies(const RopeSettings& rope, int64_t head_dim) {
  std::vector<float> frequencies;
  for (int64_t index = 0; index < head_dim; index += 2) {
    const float exponent = static_cast<float>(index) / static_cast<float>(head_dim);
    const float frequency = 1 / std::pow(static_cast<float>(rope.theta), exponent);
    frequencies.push_back(rope.type == "llama3" ? scale_like_llama3(rope, frequency)
                                                : frequency / static_cast<float>(rope.factor));
  }
  return frequencies;
}

}  // namespace tiercel
