#include "tiercel/model/families/rope_types.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>
#include <optional>
#include <utility>

// Frequencies are computed in fp32, step for step as in `transformers`: models were trained on
// those, and a position multiplies any difference.

namespace tiercel {
namespace {

constexpr double kMinFactor = 1e-6;
constexpr double kMaxFactor = 1e6;
constexpr double kFullTurn = 2 * std::numbers::pi;

double read_factor(const RopeInputs& inputs, std::string_view key,
                   std::optional<double> fallback = {}) {
  return inputs.parameters.number(key, kMinFactor, kMaxFactor, fallback);
}

/// `factor`, or else how much longer the context has become.
double read_extension(const RopeInputs& inputs) {
  return read_factor(
      inputs, "factor",
      static_cast<double>(inputs.max_positions) / static_cast<double>(inputs.original_positions));
}

RotaryConfig slowed_rotation(double theta, int64_t columns, double factor) {
  RotaryConfig rotary;
  for (const float positions : positions_per_radian(static_cast<float>(theta), columns)) {
    rotary.frequencies.push_back(1 / positions / static_cast<float>(factor));
  }
  return rotary;
}

RotaryConfig read_unscaled(const RopeInputs& inputs) {
  return slowed_rotation(inputs.theta, inputs.columns(), 1);
}

RotaryConfig read_linear(const RopeInputs& inputs) {
  return slowed_rotation(inputs.theta, inputs.columns(), read_factor(inputs, "factor"));
}

/// Pairs and frequencies are those of the whole head, but the slowest pairs stand still.
RotaryConfig read_proportional(const RopeInputs& inputs) {
  RotaryConfig rotary =
      slowed_rotation(inputs.theta, inputs.head_dim, read_factor(inputs, "factor", 1));
  std::fill(rotary.frequencies.begin() + inputs.columns() / 2, rotary.frequencies.end(), 0.0F);
  return rotary;
}

/// Long waves are slowed by the whole factor, short ones not at all, and those between in part.
RotaryConfig read_llama3(const RopeInputs& inputs) {
  const auto factor = static_cast<float>(read_factor(inputs, "factor"));
  const double low = read_factor(inputs, "low_freq_factor");
  const double high = read_factor(inputs, "high_freq_factor");
  if (high < low) {
    inputs.parameters.refuse("high_freq_factor", "but must not be less than low_freq_factor.");
  }
  const auto positions = static_cast<double>(inputs.original_positions);
  RotaryConfig rotary = read_unscaled(inputs);
  for (float& frequency : rotary.frequencies) {
    // PyTorch divides a number by a tensor through the tensor's reciprocal.
    const float wavelength = 1 / frequency * static_cast<float>(kFullTurn);
    if (wavelength > static_cast<float>(positions / low)) {
      frequency /= factor;
    } else if (wavelength > static_cast<float>(positions / high)) {
      const float turns = 1 / wavelength * static_cast<float>(positions);
      const float kept = (turns - static_cast<float>(low)) / static_cast<float>(high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
  return rotary;
}

double yarn_amplitude(const RopeInputs& inputs, double factor) {
  const auto grown = [&](double weight) { return yarn_growth(factor, weight); };
  const bool weighted =
      inputs.parameters.is_set("mscale") && inputs.parameters.is_set("mscale_all_dim");
  return read_factor(
      inputs, "attention_factor",
      weighted ? grown(read_factor(inputs, "mscale")) / grown(read_factor(inputs, "mscale_all_dim"))
               : grown(1));
}

/// The pairs over which YaRN goes from keeping a frequency to slowing it by the whole factor.
std::pair<double, double> yarn_ramp(const RopeInputs& inputs) {
  const JsonObject& parameters = inputs.parameters;
  const auto columns = static_cast<double>(inputs.columns());
  const auto pair_that_turns = [&](std::string_view key, double usual_turns) {
    const double turns = parameters.is_set(key) ? read_factor(inputs, key) : usual_turns;
    return columns *
           std::log(static_cast<double>(inputs.original_positions) / (turns * kFullTurn)) /
           (2 * std::log(inputs.theta));
  };
  double first = pair_that_turns("beta_fast", 32);
  double last = pair_that_turns("beta_slow", 1);
  if (parameters.flag("truncate", !parameters.contains("truncate"))) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, columns - 1);
  return {first, first == last ? last + 0.001 : last};
}

[[noreturn]] void refuse_columns(const RopeInputs& inputs, std::string_view needed) {
  inputs.parameters.refuse(rope_type_key(inputs.parameters),
                           fmt::format("which must turn {} of a head's columns, not {}. Change "
                                       "head_dim or partial_rotary_factor.",
                                       needed, inputs.columns()));
}

/// Peng et al., "YaRN: Efficient Context Window Extension of Large Language Models".
RotaryConfig read_yarn(const RopeInputs& inputs) {
  if (inputs.columns() % 2 != 0) refuse_columns(inputs, "an even number");
  if (inputs.theta == 1) inputs.parameters.refuse("rope_theta", "but YaRN needs a base above 1.");
  const double factor = read_extension(inputs);
  const auto [first, last] = yarn_ramp(inputs);
  RotaryConfig rotary{.amplitude = static_cast<float>(yarn_amplitude(inputs, factor))};
  for (const float positions :
       positions_per_radian(static_cast<float>(inputs.theta), inputs.columns())) {
    const auto pair = static_cast<float>(rotary.frequencies.size());
    const float ramp = (pair - static_cast<float>(first)) / static_cast<float>(last - first);
    const float kept = 1 - std::clamp(ramp, 0.0F, 1.0F);
    const float slowed = 1 / (static_cast<float>(factor) * positions);
    rotary.frequencies.push_back(slowed * (1 - kept) + 1 / positions * kept);
  }
  return rotary;
}

/// Each pair is slowed by its own factor, from the list under `key`.
std::vector<float> read_slowed_pairs(const RopeInputs& inputs, std::string_view key) {
  std::vector<float> frequencies =
      positions_per_radian(static_cast<float>(inputs.theta), inputs.columns());
  const nlohmann::json factors = inputs.parameters.value().value(key, nlohmann::json());
  const auto is_factor = [](const nlohmann::json& value) {
    return value.is_number() && value.get<double>() >= kMinFactor &&
           value.get<double>() <= kMaxFactor;
  };
  if (!factors.is_array() || factors.size() != frequencies.size() ||
      !std::all_of(factors.begin(), factors.end(), is_factor)) {
    inputs.parameters.refuse(
        key, fmt::format("but must list {} numbers from {} to {}, one for each pair that turns.",
                         frequencies.size(), kMinFactor, kMaxFactor));
  }
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    frequencies[pair] = 1 / (factors[pair].get<float>() * frequencies[pair]);
  }
  return frequencies;
}

/// Ding et al., "LongRoPE: Extending LLM Context Window Beyond 2 Million Tokens".
RotaryConfig read_longrope(const RopeInputs& inputs) {
  if (inputs.original_positions == 1) {
    inputs.parameters.refuse(rope_type_key(inputs.parameters),
                             fmt::format("which needs {} above 1.", kOriginalPositionsKey));
  }
  const double factor = std::max(1.0, read_extension(inputs));
  const double amplitude =
      std::sqrt(1 + std::log(factor) / std::log(static_cast<double>(inputs.original_positions)));
  return {.frequencies = read_slowed_pairs(inputs, "short_factor"),
          .amplitude = static_cast<float>(read_factor(inputs, "attention_factor", amplitude)),
          .short_length = inputs.original_positions,
          .long_frequencies = read_slowed_pairs(inputs, "long_factor")};
}

RotaryConfig read_dynamic(const RopeInputs& inputs) {
  if (inputs.columns() <= 2) refuse_columns(inputs, "more than 2");
  RotaryConfig rotary = read_unscaled(inputs);
  rotary.short_length = inputs.max_positions;
  rotary.stretch = {inputs.theta, read_factor(inputs, "factor"), inputs.columns()};
  return rotary;
}

}  // namespace

double yarn_growth(double factor, double weight) {
  return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
}

const std::vector<RopeType>& rope_types() {
  static const std::vector<RopeType> types{
      {"default", read_unscaled, {}},
      {"dynamic", read_dynamic, {"factor"}},
      {"linear", read_linear, {"factor"}},
      {"llama3",
       read_llama3,
       {"factor", kOriginalPositionsKey, "low_freq_factor", "high_freq_factor"}},
      {"longrope",
       read_longrope,
       {"factor", kOriginalPositionsKey, "attention_factor", "short_factor", "long_factor"}},
      {"proportional", read_proportional, {"factor"}},
      {"yarn",
       read_yarn,
       {"factor", kOriginalPositionsKey, "attention_factor", "beta_fast", "beta_slow", "mscale",
        "mscale_all_dim", "truncate"}},
  };
  return types;
}

}  // namespace tiercel
