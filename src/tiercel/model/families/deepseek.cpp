// DeepSeek-V3, and the GLMs that took its experts or also its attention.

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "tiercel/model/blocks/latent_attention.h"
#include "tiercel/model/families/families.h"
#include "tiercel/model/families/mixture_parts.h"
#include "tiercel/model/families/unread_settings.h"

namespace tiercel {
namespace {

struct LatentDefaults {
  int64_t query_rank;
  int64_t plain_dim;
  int64_t value_dim;
};

/// True if the key is absent. Null turns it off.
bool read_usual_flag(const JsonObject& settings, std::string_view key) {
  return settings.flag(key, !settings.contains(key));
}

/// The attention of the result has the heads and the rotation, but no layer has that attention.
LlamaParts read_latent_sizes(const JsonObject& settings, LlamaDefaults defaults) {
  defaults.head_dim = settings.integer("qk_rope_head_dim", 2, kMaxWidth / kMaxHeads, 64);
  if (defaults.head_dim % 2 != 0) settings.refuse("qk_rope_head_dim", "but must be even.");
  LlamaParts llama = read_llama_parts(settings, defaults);
  if (llama.attention.head_dim != defaults.head_dim) {
    settings.refuse("head_dim",
                    fmt::format("but must repeat qk_rope_head_dim, {}.", defaults.head_dim));
  }
  if (llama.attention.kv_heads != llama.attention.heads) {
    settings.refuse("num_key_value_heads",
                    fmt::format("but latent attention has keys for each of its {} heads.",
                                llama.attention.heads));
  }
  return llama;
}

LatentAttentionConfig read_latent_attention(const JsonObject& settings, const LlamaParts& llama,
                                            const LatentDefaults& defaults) {
  LatentAttentionConfig latent;
  latent.heads = llama.attention.heads;
  latent.query_rank = settings.integer("q_lora_rank", 1, kMaxWidth,
                                       settings.contains("q_lora_rank") ? 0 : defaults.query_rank);
  latent.latent_dim = settings.integer("kv_lora_rank", 1, kMaxWidth, 512);
  const int64_t widest = kMaxWidth / latent.heads;
  latent.plain_dim = settings.integer("qk_nope_head_dim", 1, widest, defaults.plain_dim);
  latent.rotary_dim = llama.attention.head_dim;
  latent.value_dim = settings.integer("v_head_dim", 1, widest, defaults.value_dim);
  allow_repeated(settings, "qk_head_dim", latent.key_dim());
  latent.scale =
      static_cast<float>(usual_attention_scale(latent.key_dim()) * read_score_growth(settings));
  latent.rotary = llama.attention.rotary;
  latent.adjacent_pairs = read_usual_flag(settings, "rope_interleave");

  const bool bias = settings.flag("attention_bias", false);
  constexpr float kEpsilon = 1e-6F;  // Whatever `rms_norm_eps` says, as in `transformers`.
  latent.query_latent = {"self_attn.q_a_proj", bias};
  latent.query_norm = {.module = "self_attn.q_a_layernorm", .epsilon = kEpsilon};
  latent.query = {latent.query_rank > 0 ? "self_attn.q_b_proj" : "self_attn.q_proj"};
  latent.latent = {"self_attn.kv_a_proj_with_mqa", bias};
  latent.latent_norm = {.module = "self_attn.kv_a_layernorm", .epsilon = kEpsilon};
  latent.key_value = {"self_attn.kv_b_proj"};
  latent.output = {"self_attn.o_proj", bias};
  return latent;
}

LlamaParts read_latent_parts(const JsonObject& settings, const LlamaDefaults& defaults,
                             const LatentDefaults& latent_defaults) {
  LlamaParts llama = read_latent_sizes(settings, defaults);
  const LayerConfig layer{
      {llama.attention_block.around(read_latent_attention(settings, llama, latent_defaults)),
       llama.mlp_block.around(llama.mlp)}};
  llama.model.layers.assign(llama.layers, layer);
  return llama;
}

RoutingRule read_grouped_routing(const JsonObject& settings, const ExpertsConfig& experts,
                                 RoutingRule rule) {
  rule.scores = ScoreKind::sigmoid;
  rule.renormalize = read_usual_flag(settings, "norm_topk_prob");
  rule.scale = static_cast<float>(settings.number("routed_scaling_factor", 1e-6, 1e6, rule.scale));
  rule.groups = settings.integer("n_group", 1, kMostExperts, rule.groups);
  rule.chosen_groups = settings.integer("topk_group", 1, kMostExperts, rule.chosen_groups);
  const int64_t size = experts.count / rule.groups;
  if (experts.count % rule.groups != 0 || size < 2) {
    settings.refuse("n_group", fmt::format("but {} experts do not form {} equal groups of at least "
                                           "two.",
                                           experts.count, rule.groups));
  }
  if (rule.chosen_groups > rule.groups) {
    settings.refuse("topk_group", fmt::format("but a token cannot choose {} of {} groups.",
                                              rule.chosen_groups, rule.groups));
  }
  if (experts.chosen > rule.chosen_groups * size) {
    settings.refuse("num_experts_per_tok",
                    fmt::format("but the {} groups of topk_group hold only {} experts.",
                                rule.chosen_groups, rule.chosen_groups * size));
  }
  return rule;
}

/// The layers after the last one predict further tokens, to generate faster.
void carry_prediction_layers(const JsonObject& settings, LlamaParts& llama) {
  const int64_t count = settings.integer(
      choose_alias(settings, "num_nextn_predict_layers", "num_mtp_layers"), 0, kMaxLayers, 1);
  for (int64_t layer = llama.layers; layer < llama.layers + count; ++layer) {
    llama.model.unused_modules.push_back(fmt::format("layers.{}", layer));
  }
}

ModelConfig finish_like_deepseek(const JsonObject& settings, LlamaParts& llama,
                                 ExpertsDefaults defaults, const RoutingRule& usual_rule,
                                 const LayerRule& sparse) {
  defaults.router_loss = 0;
  defaults.count_key = "n_routed_experts";
  defaults.count_alias = "num_local_experts";
  ExpertsConfig experts = read_experts(settings, defaults, llama);
  experts.router.rule = read_grouped_routing(settings, experts, usual_rule);
  experts.router.selection_bias = "mlp.gate.e_score_correction_bias";
  MlpConfig& shared = experts.shared.emplace(llama.mlp);
  shared.width =
      experts.width * settings.integer("n_shared_experts", 1, kMaxWidth / experts.width, 1);
  shared.gate = {"mlp.shared_experts.gate_proj"};
  shared.up = {"mlp.shared_experts.up_proj"};
  shared.down = {"mlp.shared_experts.down_proj"};
  settings.pass_over({"aux_loss_alpha", "seq_aux", "ep_size"});  // How the release was trained.
  carry_prediction_layers(settings, llama);
  return finish_with_experts(settings, llama, experts, sparse);
}

LayerRule read_first_dense_layers(const JsonObject& settings, int64_t fallback) {
  const int64_t dense = settings.integer("first_k_dense_replace", 0, INT32_MAX, fallback);
  return [dense](int layer) { return layer >= dense; };
}

LayerRule read_mlp_layer_types(const JsonObject& settings, int layers) {
  constexpr std::string_view kKey = "mlp_layer_types";
  const LayerRule after_first_dense = read_first_dense_layers(settings, 1);
  if (!settings.has(kKey)) {
    if (after_first_dense(0) || !after_first_dense(1)) {
      settings.refuse("first_k_dense_replace",
                      "which transformers overlooks in this family. Say it in mlp_layer_types.");
    }
    return after_first_dense;
  }
  const std::vector<std::string> types = settings.texts(kKey);
  if (std::ssize(types) != layers ||
      std::ranges::count(types, "dense") + std::ranges::count(types, "sparse") != layers) {
    settings.refuse(kKey,
                    fmt::format("but must say dense or sparse for each of {} layers.", layers));
  }
  return [types](int layer) { return types[layer] == "sparse"; };
}

}  // namespace

ModelConfig configure_deepseek_v3(const JsonObject& settings) {
  LlamaParts llama = read_latent_parts(settings,
                                       {.vocabulary = 129280,
                                        .hidden = 7168,
                                        .mlp = 18432,
                                        .layers = 61,
                                        .heads = 128,
                                        .max_positions = 4096},
                                       {.query_rank = 1536, .plain_dim = 128, .value_dim = 128});
  return finish_like_deepseek(settings, llama, {.count = 256, .chosen = 8, .width = 2048},
                              {.scale = 2.5F, .groups = 8, .chosen_groups = 4},
                              read_first_dense_layers(settings, 3));
}

ModelConfig configure_glm4_moe(const JsonObject& settings) {
  LlamaParts llama = read_llama_parts(settings, {.vocabulary = 151552,
                                                 .mlp = 10944,
                                                 .layers = 46,
                                                 .heads = 96,
                                                 .kv_heads = 8,
                                                 .max_positions = 131072,
                                                 .norm_epsilon = 1e-5,
                                                 .rope = RopeDefaults{.share = 0.5}});
  llama.set_attention_biases(settings.flag("attention_bias", false), false);
  if (settings.flag("use_qk_norm", false)) llama.add_head_norms();
  return finish_like_deepseek(settings, llama, {.count = 128, .chosen = 8, .width = 1408}, {},
                              read_first_dense_layers(settings, 1));
}

ModelConfig configure_glm4_moe_lite(const JsonObject& settings) {
  LlamaParts llama = read_latent_parts(settings,
                                       {.vocabulary = 154880,
                                        .hidden = 2048,
                                        .mlp = 10240,
                                        .layers = 47,
                                        .heads = 20,
                                        .max_positions = 202752,
                                        .norm_epsilon = 1e-5},
                                       {.query_rank = 768, .plain_dim = 192, .value_dim = 256});
  return finish_like_deepseek(settings, llama, {.count = 64, .chosen = 4, .width = 1536},
                              {.scale = 1.8F}, read_mlp_layer_types(settings, llama.layers));
}

}  // namespace tiercel
