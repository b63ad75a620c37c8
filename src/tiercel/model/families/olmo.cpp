#include "tiercel/model/families/families.h"
#include "tiercel/model/families/layer_rotations.h"
#include "tiercel/model/families/llama_parts.h"

namespace tiercel {
namespace {

/// Llama with its norms after the bodies, and with norms over all queries and over all keys.
LlamaParts read_olmo_parts(const JsonObject& settings, const std::optional<RopeDefaults>& rope) {
  LlamaParts llama = read_llama_parts(
      settings, {.vocabulary = 50304, .norm_epsilon = 1e-5, .rope = rope, .padding_token = 1});
  read_attention_bias(settings, llama);
  llama.attention_block = {.norm_after = llama.norm("post_attention_layernorm")};
  llama.mlp_block = {.norm_after = llama.norm("post_feedforward_layernorm")};
  llama.add_head_norms();
  llama.attention.norms_span_heads = true;
  return llama;
}

}  // namespace

ModelConfig configure_olmo2(const JsonObject& settings) {
  return read_olmo_parts(settings, RopeDefaults{}).finish();
}

ModelConfig configure_olmo3(const JsonObject& settings) {
  LlamaParts llama = read_olmo_parts(settings, std::nullopt);
  // `rope_theta` reaches only the full layers, like `rope_scaling`.
  LayerRotations rotations(settings, {.theta = 5e5, .theta_key = ""}, {.theta = 5e5});
  for (const int64_t window :
       place_windows(settings, llama.layers, read_window(settings, 4096), all_but_every(4))) {
    llama.attention.window = window;
    rotations.apply(llama.attention, llama.model);
    llama.add_layer();
  }
  return llama.finish();
}

}  // namespace tiercel
