#include <nlohmann/json.hpp>

#include "tiercel/model/families/families.h"
#include "tiercel/model/families/mixture_parts.h"
#include "tiercel/model/families/unread_settings.h"

namespace tiercel {
namespace {

ExpertsConfig read_gpt_oss_experts(const JsonObject& settings, LlamaParts& llama) {
  ExpertsConfig experts = read_experts(settings,
                                       {.count = 128,
                                        .chosen = 4,
                                        .count_key = "num_local_experts",
                                        .count_alias = "num_experts",
                                        .width_key = ""},
                                       llama);
  allow_repeated(settings, "experts_per_token", experts.chosen);
  if (experts.activation != ActivationKind::silu) {
    settings.refuse("hidden_act", "but this family has an activation of its own. Set it to silu.");
  }
  experts.clamping = {static_cast<float>(settings.number("swiglu_limit", 1e-6, 1e30, 7)),
                      static_cast<float>(settings.number("swiglu_alpha", 1e-6, 1e6, 1.702))};
  experts.router.projection = {.module = "mlp.router", .bias = true};
  experts.gate = experts.up = {.module = "mlp.experts.gate_up_proj",
                               .bias = true,
                               .transposed = true,
                               .turns = experts.width};
  experts.down = {.module = "mlp.experts.down_proj", .bias = true, .transposed = true};
  return experts;
}

}  // namespace

/// Attention with sinks and, in every other layer, a window. Its experts have biases and clamps.
ModelConfig configure_gpt_oss(const JsonObject& settings) {
  const RopeDefaults rope{.theta = 150000,
                          .parameters = R"({"rope_type": "yarn", "factor": 32, "truncate": false,
                                            "original_max_position_embeddings": 4096})"};
  LlamaParts llama = read_llama_parts(settings, {.vocabulary = 201088,
                                                 .hidden = 2880,
                                                 .mlp = 2880,
                                                 .layers = 36,
                                                 .heads = 64,
                                                 .kv_heads = 8,
                                                 .head_dim = 64,
                                                 .max_positions = 131072,
                                                 .norm_epsilon = 1e-5,
                                                 .rope = rope});
  settings.pass_over({"initial_context_length"});  // Releases repeat what YaRN's parameters say.
  const bool bias = settings.flag("attention_bias", true);
  llama.set_attention_biases(bias, bias);
  llama.attention.sinks = "self_attn.sinks";
  for (const int64_t window :
       place_windows(settings, llama.layers, read_window(settings, 128), all_but_every(2))) {
    llama.attention.window = window;
    llama.add_layer();
  }
  return finish_with_experts(settings, llama, read_gpt_oss_experts(settings, llama));
}

}  // namespace tiercel
