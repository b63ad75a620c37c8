#include "tiercel/model/families/mixture_parts.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>
#include <vector>

namespace tiercel {
namespace {

std::optional<int64_t> unless_zero(int64_t fallback) {
  return fallback > 0 ? std::optional(fallback) : std::nullopt;
}

}  // namespace

ExpertsConfig read_experts(const JsonObject& settings, const ExpertsDefaults& defaults,
                           LlamaParts& llama) {
  ExpertsConfig experts;
  experts.count = settings.integer(choose_alias(settings, defaults.count_key, defaults.count_alias),
                                   1, kMostExperts, unless_zero(defaults.count));
  experts.chosen =
      settings.integer(defaults.chosen_key, 1, kMostChoices, unless_zero(defaults.chosen));
  if (experts.chosen > experts.count) {
    settings.refuse(defaults.chosen_key, fmt::format("but a token cannot choose {} of {} experts.",
                                                     experts.chosen, experts.count));
  }
  experts.width = defaults.width_key.empty() ? llama.mlp.width
                                             : settings.integer(defaults.width_key, 1, kMaxWidth,
                                                                unless_zero(defaults.width));
  experts.activation = llama.mlp.activation;
  experts.router.projection = {"mlp.gate"};
  experts.gate = {.module = "mlp.experts.gate_up_proj", .of_one_expert = "gate_proj"};
  experts.up = {.module = "mlp.experts.gate_up_proj", .of_one_expert = "up_proj"};
  experts.down = {.module = "mlp.experts.down_proj", .of_one_expert = "down_proj"};

  const double weight = settings.number("router_aux_loss_coef", 0, 1e6, defaults.router_loss);
  if (settings.flag("output_router_logits", false)) llama.model.router_loss = weight;
  return experts;
}

void name_stacked_experts(ExpertsConfig& experts, std::string_view gate_and_up,
                          std::string_view down) {
  experts.gate = experts.up = {gate_and_up};
  experts.down = {down};
}

LayerRule read_sparse_layers(const JsonObject& settings) {
  const int64_t step = settings.integer("decoder_sparse_step", 1, INT32_MAX, 1);
  std::vector<int64_t> dense;
  if (settings.has("mlp_only_layers")) dense = settings.sizes("mlp_only_layers");
  return [step, dense](int layer) {
    return (layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0;
  };
}

void refuse_other_routing(const JsonObject& settings, const ExpertsConfig& experts) {
  const bool is_sigmoid = experts.router.rule.scores == ScoreKind::sigmoid;
  const std::pair<std::string_view, nlohmann::json> in_force[] = {
      {"scoring_func", is_sigmoid ? "sigmoid" : "softmax"},
      {"topk_method", is_sigmoid ? "noaux_tc" : "greedy"},
      {"norm_topk_prob", experts.router.rule.renormalize},
      {"routed_scaling_factor", 1},
      {"n_group", 1},
      {"topk_group", 1},
      {"router_jitter_noise", 0},
      {"moe_layer_freq", 1},
      {"decoder_sparse_step", 1},
      {"first_k_dense_replace", 0},
      {"mlp_only_layers", nlohmann::json::array()},
      {"n_shared_experts", experts.shared ? 1 : 0},
      {"shared_expert_intermediate_size", experts.shared ? experts.shared->width : 0}};
  for (const auto& [key, value] : in_force) {
    if (settings.was_read(key) || !settings.has(key) || settings.value().at(key) == value) continue;
    settings.refuse(key, fmt::format("which is not implemented in this family. Use a model where "
                                     "it is {}.",
                                     value.dump()));
  }
}

ModelConfig finish_with_experts(const JsonObject& settings, LlamaParts& llama,
                                const ExpertsConfig& experts, const LayerRule& sparse) {
  refuse_other_routing(settings, experts);
  ModelConfig model = llama.finish();
  bool has_router = false;
  for (int layer = 0; layer < llama.layers; ++layer) {
    if (sparse && !sparse(layer)) continue;
    model.layers[layer].blocks.back() = llama.mlp_block.around(experts);
    has_router = true;
  }
  if (!has_router) model.router_loss = 0;
  return model;
}

}  // namespace tiercel
