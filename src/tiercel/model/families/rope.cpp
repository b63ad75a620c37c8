#include "tiercel/model/families/rope.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "tiercel/model/families/common_settings.h"
#include "tiercel/model/families/rope_types.h"

namespace tiercel {
namespace {

constexpr double kMaxTheta = 1e30;
constexpr double kMaxGrowth = 1e3;
constexpr std::string_view kShareKey = "partial_rotary_factor";
constexpr std::string_view kGrowthKey = "llama_4_scaling_beta";
/// Where queries grow, the parameters may repeat this top-level key, to no effect.
constexpr std::string_view kLimitKey = "max_position_embeddings";

/// Any type may have these. One that has no use for them is the same without, in `transformers`
/// too.
constexpr auto kCommonRopeKeys =
    std::to_array<std::string_view>({"rope_type", "type", "rope_theta", kShareKey, "factor",
                                     "low_freq_factor", "high_freq_factor", kOriginalPositionsKey});
/// These share the pairs out among time, height and width, which in text are all the position.
constexpr auto kImageRopeKeys =
    std::to_array<std::string_view>({"mrope_section", "mrope_interleaved"});

bool is_among(std::string_view key, const auto& keys) { return std::ranges::count(keys, key) > 0; }

const char* parameters_key(const JsonObject& settings) {
  return settings.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters";
}

bool is_read(std::string_view key, const RopeType& type, const RopeDefaults& defaults) {
  return is_among(key, type.keys) || is_among(key, kImageRopeKeys) ||
         (defaults.grows_queries && (key == kGrowthKey || key == kLimitKey));
}

const RopeType& read_rope_type(const JsonObject& parameters, const RopeDefaults& defaults) {
  const std::string_view key = rope_type_key(parameters);
  std::string name = parameters.text(key, "default");
  if (name == "mrope") name = "default";
  if (defaults.only_longrope && (name == "su" || name == "yarn")) name = "longrope";
  std::vector<std::string_view> known;
  for (const RopeType& type : rope_types()) {
    if (defaults.only_longrope && type.name != "default" && type.name != "longrope") continue;
    if (type.name == name) return type;
    known.push_back(type.name);
  }
  parameters.refuse(key, fmt::format("which is not implemented. Use a model with one of: {}.",
                                     fmt::join(known, ", ")));
}

void refuse_unknown_keys(const JsonObject& parameters, const RopeType& type,
                         const RopeDefaults& defaults) {
  for (const std::string& key : parameters.keys()) {
    if (parameters.has(key) && !is_read(key, type, defaults) && !is_among(key, kCommonRopeKeys)) {
      parameters.refuse(key, fmt::format("which is not implemented for the type {}. Remove it if "
                                         "the model does not need it.",
                                         type.name));
    }
  }
}

bool turns_a_share(const RopeType& type, const RopeDefaults& defaults) {
  return defaults.share || type.name == "proportional";
}

double read_share(const JsonObject& settings, const JsonObject& parameters, const RopeType& type,
                  const RopeDefaults& defaults) {
  const double outer = settings.number(defaults.share_key, 0, 1, defaults.share.value_or(1));
  const double share = parameters.number(kShareKey, 0, 1, outer);
  if (turns_a_share(type, defaults)) return share;
  constexpr std::string_view kComplaint = "but this family turns the whole head. Remove the key.";
  if (outer != 1) settings.refuse(defaults.share_key, kComplaint);
  if (share != 1) parameters.refuse(kShareKey, kComplaint);
  return 1;
}

RopeInputs read_rope_inputs(const JsonObject& settings, const JsonObject& parameters,
                            const RopeType& type, const RopeDefaults& defaults, int64_t head_dim,
                            const ModelConfig& model) {
  refuse_unknown_keys(parameters, type, defaults);
  const double outer_theta = settings.number(defaults.theta_key, 1, kMaxTheta, defaults.theta);
  RopeInputs inputs{.parameters = parameters,
                    .theta = parameters.number("rope_theta", 1, kMaxTheta, outer_theta),
                    .share = read_share(settings, parameters, type, defaults),
                    .head_dim = head_dim,
                    .max_positions = model.unstretched_positions > 0 ? model.unstretched_positions
                                                                     : model.max_positions};
  if (is_among(kOriginalPositionsKey, type.keys)) {
    inputs.original_positions =
        parameters.integer(kOriginalPositionsKey, 1, INT32_MAX, inputs.max_positions);
  } else if (defaults.grows_queries) {
    inputs.original_positions = parameters.integer(kOriginalPositionsKey, 1, INT32_MAX);
  }
  return inputs;
}

RotaryConfig read_rotation(const RopeType& type, const RopeInputs& inputs,
                           const RopeDefaults& defaults, ModelConfig& model) {
  RotaryConfig rotary = type.read(inputs);
  if (defaults.grows_queries) {
    rotary.query_growth = {static_cast<float>(inputs.parameters.number(kGrowthKey, 0, kMaxGrowth)),
                           inputs.original_positions};
  }
  if (rotary.stretch.factor > 1) {
    const auto stretched =
        static_cast<int64_t>(rotary.stretch.factor * static_cast<double>(inputs.max_positions));
    model.unstretched_positions = inputs.max_positions;
    model.max_positions = std::clamp(stretched, model.max_positions, kMaxPositions);
  }
  return rotary;
}

// Version 4 ignores `rope_parameters`, and would silently fall back to its default theta.
void spell_out(const JsonObject& settings, const RopeType& type, const RopeInputs& inputs,
               const RopeDefaults& defaults, ModelConfig& model) {
  auto& keys = model.spelled_out;
  // Version 4's Phi-3 takes no more than "type" and the two lists in `rope_scaling`.
  nlohmann::json scaling = {{defaults.only_longrope ? "type" : "rope_type", type.name}};
  for (const auto& [key, value] : inputs.parameters.value().items()) {
    if (key == kOriginalPositionsKey || !is_read(key, type, defaults)) continue;
    // Version 4 wants factors with a decimal point.
    const bool is_factor = value.is_number() && key != kLimitKey;
    scaling[key] = is_factor ? nlohmann::json(value.get<double>()) : value;
  }
  if (inputs.original_positions > 0 && defaults.original_positions > 0) {
    keys[std::string(kOriginalPositionsKey)] = std::to_string(inputs.original_positions);
  } else if (inputs.original_positions > 0) {
    scaling[kOriginalPositionsKey] = inputs.original_positions;
  }
  if (defaults.share) {
    keys[std::string(defaults.share_key)] = nlohmann::json(inputs.share).dump();
  } else if (turns_a_share(type, defaults)) {
    scaling[kShareKey] = inputs.share;
  }
  keys[std::string(defaults.theta_key)] = nlohmann::json(inputs.theta).dump();
  const bool is_implied =
      type.name == "default" && scaling.size() == 1 && defaults.parameters == "{}";
  keys["rope_scaling"] = is_implied ? "null" : scaling.dump();

  if (!settings.contains("rope_parameters")) return;
  scaling["rope_type"] = type.name;
  scaling["rope_theta"] = inputs.theta;
  if (defaults.share) scaling[kShareKey] = inputs.share;
  keys["rope_parameters"] = scaling.dump();
}

}  // namespace

RotaryConfig read_rotary(const JsonObject& settings, const RopeDefaults& defaults, int64_t head_dim,
                         ModelConfig& model) {
  settings.pass_over({"rope_parameters", kOriginalPositionsKey});  // Not every spelling uses them.
  const char* key = parameters_key(settings);
  const JsonObject parameters = settings.has(key)
                                    ? settings.object(key)
                                    : JsonObject::parse(defaults.parameters, "config.json");
  const RopeType& type = read_rope_type(parameters, defaults);
  RopeInputs inputs = read_rope_inputs(settings, parameters, type, defaults, head_dim, model);
  if (is_among(kOriginalPositionsKey, type.keys)) {
    inputs.original_positions = settings.integer(
        kOriginalPositionsKey, 1, INT32_MAX,
        defaults.original_positions > 0 ? defaults.original_positions : inputs.original_positions);
  }
  RotaryConfig rotary = read_rotation(type, inputs, defaults, model);
  spell_out(settings, type, inputs, defaults, model);
  return rotary;
}

double read_score_growth(const JsonObject& settings) {
  const char* key = parameters_key(settings);
  if (!settings.has(key) || !settings.object(key).is_set("mscale_all_dim")) return 1;
  const JsonObject parameters = settings.object(key);
  const double growth =
      yarn_growth(parameters.number("factor", 0, 1e6), parameters.number("mscale_all_dim", 0, 1e6));
  return growth * growth;
}

RotaryConfig read_rotary_parameters(const JsonObject& settings, const JsonObject& parameters,
                                    const RopeDefaults& defaults, int64_t head_dim,
                                    ModelConfig& model) {
  const RopeType& type = read_rope_type(parameters, defaults);
  if (parameters.contains("truncate") && !parameters.is_set("truncate")) {
    parameters.refuse("truncate",
                      "which transformers does not apply to one kind of layer. Remove the key.");
  }
  return read_rotation(type,
                       read_rope_inputs(settings, parameters, type, defaults, head_dim, model),
                       defaults, model);
}

}  // namespace tiercel
