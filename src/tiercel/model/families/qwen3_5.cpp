#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "tiercel/model/blocks/delta_net.h"
#include "tiercel/model/families/families.h"
#include "tiercel/model/families/mixture_parts.h"
#include "tiercel/model/families/unread_settings.h"

namespace tiercel {
namespace {

DeltaNetConfig read_delta_net(const JsonObject& settings, const LlamaParts& llama) {
  DeltaNetConfig delta;
  delta.key_heads = settings.integer("linear_num_key_heads", 1, kMaxHeads, 16);
  delta.value_heads = settings.integer("linear_num_value_heads", 1, kMaxHeads, 32);
  if (delta.value_heads % delta.key_heads != 0) {
    settings.refuse("linear_num_value_heads",
                    fmt::format("but must be a multiple of the {} key heads.", delta.key_heads));
  }
  delta.key_dim = settings.integer("linear_key_head_dim", 1, kWidestDeltaHead, 128);
  delta.value_dim = settings.integer("linear_value_head_dim", 1, kWidestDeltaHead, 128);
  delta.taps = settings.integer("linear_conv_kernel_dim", 1, kMostTaps, 4);
  delta.activation = llama.mlp.activation;
  delta.query_key_value = {"linear_attn.in_proj_qkv"};
  delta.gate = {"linear_attn.in_proj_z"};
  delta.strength = {"linear_attn.in_proj_b"};
  delta.decay = {"linear_attn.in_proj_a"};
  delta.convolution = "linear_attn.conv1d";
  delta.log_rates = "linear_attn.A_log";
  delta.decay_biases = "linear_attn.dt_bias";
  delta.norm = llama.norm("linear_attn.norm");
  delta.norm.weight_offset = 0;
  delta.output = {"linear_attn.out_proj"};
  return delta;
}

/// Released files have these keys. `transformers` reads neither, and computes as if they said this.
void refuse_other_gates(const JsonObject& settings) {
  if (!settings.flag("attn_output_gate", true)) {
    settings.refuse("attn_output_gate", "which is not implemented. Use a model with the gate.");
  }
  if (read_activation(settings, "output_gate_type", "silu") != ActivationKind::silu) {
    settings.refuse("output_gate_type", "which is not implemented. Use a model with swish.");
  }
}

LlamaParts read_hybrid_parts(const JsonObject& settings, LlamaDefaults defaults) {
  defaults.heads = 16;
  defaults.head_dim = 256;
  defaults.max_positions = 32768;
  defaults.rope = RopeDefaults{.share = 0.25};
  defaults.norm_offset = 1;
  LlamaParts llama = read_llama_parts(settings, defaults);
  refuse_other_gates(settings);
  read_attention_bias(settings, llama);
  llama.attention.query.turns = llama.attention.heads;
  llama.attention.gate = llama.attention.query;
  llama.add_head_norms();
  llama.model.unused_modules = {"mtp"};  // Predicts several tokens at once, to generate faster.
  settings.pass_over({"mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"});
  allow_repeated(settings, "mamba_ssm_dtype", "float32");  // Of the delta rule's state.
  return llama;
}

/// Gated DeltaNets, with gated attention in their place in every fourth layer.
void add_hybrid_layers(const JsonObject& settings, LlamaParts& llama, const DeltaNetConfig& delta) {
  const int64_t interval = settings.integer("full_attention_interval", 1, INT32_MAX, 4);
  for (const bool is_delta :
       place_layers(settings, llama.layers, "linear_attention", all_but_every(interval))) {
    llama.add_layer();
    if (is_delta) llama.model.layers.back().blocks.front() = llama.attention_block.around(delta);
  }
}

ExpertsConfig read_hybrid_experts(const JsonObject& settings, const ExpertsDefaults& defaults,
                                  LlamaParts& llama) {
  ExpertsConfig experts = read_experts(settings, defaults, llama);
  MlpConfig& shared = experts.shared.emplace(llama.mlp);
  shared.width = settings.integer("shared_expert_intermediate_size", 1, kMaxWidth, 512);
  shared.gate = {"mlp.shared_expert.gate_proj"};
  shared.up = {"mlp.shared_expert.up_proj"};
  shared.down = {"mlp.shared_expert.down_proj"};
  experts.shared_gate = {"mlp.shared_expert_gate"};
  return experts;
}

}  // namespace

ModelConfig configure_qwen3_5_text(const JsonObject& settings) {
  LlamaParts llama =
      read_hybrid_parts(settings, {.vocabulary = 248320, .mlp = 12288, .kv_heads = 4});
  add_hybrid_layers(settings, llama, read_delta_net(settings, llama));
  return llama.finish();
}

ModelConfig configure_qwen3_5_moe_text(const JsonObject& settings) {
  LlamaParts llama = read_hybrid_parts(
      settings, {.vocabulary = 248320, .hidden = 2048, .layers = 40, .kv_heads = 2});
  add_hybrid_layers(settings, llama, read_delta_net(settings, llama));
  const ExpertsConfig experts =
      read_hybrid_experts(settings, {.count = 256, .chosen = 8, .width = 512}, llama);
  return finish_with_experts(settings, llama, experts);
}

/// Its DeltaNets have two projections in place of four, whose outputs go key head by key head.
ModelConfig configure_qwen3_next(const JsonObject& settings) {
  LlamaParts llama = read_hybrid_parts(
      settings, {.vocabulary = 151936, .hidden = 2048, .mlp = 5632, .layers = 48, .kv_heads = 2});
  allow_repeated(settings, "use_sliding_window", false);
  DeltaNetConfig delta = read_delta_net(settings, llama);
  delta.query_key_value = {.module = "linear_attn.in_proj_qkvz", .turns = delta.key_heads};
  delta.gate = delta.query_key_value;
  delta.strength = {.module = "linear_attn.in_proj_ba", .turns = delta.key_heads};
  delta.decay = delta.strength;
  add_hybrid_layers(settings, llama, delta);
  ExpertsConfig experts =
      read_hybrid_experts(settings, {.count = 512, .chosen = 10, .width = 512}, llama);
  experts.router.rule.renormalize = settings.flag("norm_topk_prob", true);
  return finish_with_experts(settings, llama, experts, read_sparse_layers(settings));
}

}  // namespace tiercel
