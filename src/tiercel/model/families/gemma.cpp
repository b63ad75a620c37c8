#include <cmath>
#include <nlohmann/json.hpp>

#include "tiercel/model/families/families.h"
#include "tiercel/model/families/gemma_parts.h"
#include "tiercel/model/families/layer_rotations.h"
#include "tiercel/model/families/unread_settings.h"

namespace tiercel {
namespace {

/// `fallback` if the key is absent. Null turns it off, and gives 0.
float read_cap(const JsonObject& settings, std::string_view key, double fallback) {
  return static_cast<float>(settings.number(key, 1e-3, 1e6, settings.contains(key) ? 0 : fallback));
}

float read_gemma_scale(const JsonObject& settings) {
  return static_cast<float>(1 /
                            std::sqrt(settings.number("query_pre_attn_scalar", 1e-6, 1e9, 256)));
}

}  // namespace

LlamaDefaults gemma_defaults(int64_t vocabulary, int64_t max_positions) {
  return {.vocabulary = vocabulary,
          .hidden = 2304,
          .mlp = 9216,
          .layers = 26,
          .heads = 8,
          .kv_heads = 4,
          .head_dim = 256,
          .max_positions = max_positions,
          .rope = std::nullopt,
          .tied_embeddings = true,
          .padding_token = 0,
          .norm_offset = 1,
          .activation_key = "hidden_activation",
          .activation = "gelu_pytorch_tanh"};
}

LlamaParts read_gemma_parts(const JsonObject& settings, const LlamaDefaults& defaults,
                            double logit_cap) {
  LlamaParts llama = read_llama_parts(settings, defaults);
  allow_repeated(settings, "hidden_act",
                 settings.text(defaults.activation_key, defaults.activation));
  read_attention_bias(settings, llama);
  llama.model.embedding.scale = static_cast<float>(std::sqrt(llama.model.hidden));
  llama.model.head.cap = read_cap(settings, "final_logit_softcapping", logit_cap);
  llama.attention_block.norm_after = llama.norm("post_attention_layernorm");
  llama.mlp_block.norm_before = llama.norm("pre_feedforward_layernorm");
  llama.mlp_block.norm_after = llama.norm("post_feedforward_layernorm");
  return llama;
}

ModelConfig configure_gemma2(const JsonObject& settings) {
  LlamaDefaults defaults = gemma_defaults(256000, 8192);
  defaults.rope = RopeDefaults{};
  LlamaParts llama = read_gemma_parts(settings, defaults, 30);
  llama.attention.scale = read_gemma_scale(settings);
  llama.attention.cap = read_cap(settings, "attn_logit_softcapping", 50);
  const int64_t size = read_window(settings, 4096);
  allow_repeated(settings, "sliding_window_size", size);
  for (const int64_t window : place_windows(settings, llama.layers, size, all_but_every(2))) {
    llama.attention.window = window;
    llama.add_layer();
  }
  return llama.finish();
}

ModelConfig configure_gemma3_text(const JsonObject& settings) {
  LlamaParts llama = read_gemma_parts(settings, gemma_defaults(262208, 131072), 0);
  if (settings.has("attn_logit_softcapping")) {
    settings.refuse("attn_logit_softcapping", "but Gemma 3 caps no scores. Set it to null.");
  }
  llama.attention.scale = read_gemma_scale(settings);
  llama.add_head_norms();
  const LayerRotations rotations(settings, {.theta_key = "rope_local_base_freq"}, {.theta = 1e6});
  const int64_t interval = settings.integer("sliding_window_pattern", 1, INT32_MAX, 6);
  for (const int64_t window : place_windows(settings, llama.layers, read_window(settings, 4096),
                                            all_but_every(interval))) {
    llama.attention.window = window;
    rotations.apply(llama.attention, llama.model);
    llama.add_layer();
  }
  return llama.finish();
}

}  // namespace tiercel
