#include "tiercel/model/families/families.h"
#include "tiercel/model/families/llama_parts.h"

namespace tiercel {
namespace {

LlamaParts read_qwen_parts(const JsonObject& settings, int64_t default_head_dim) {
  return read_llama_parts(settings, {.vocabulary = 151936,
                                     .mlp = 22016,
                                     .kv_heads = 32,
                                     .head_dim = default_head_dim,
                                     .max_positions = 32768});
}

ModelConfig with_qwen_windows(const JsonObject& settings, LlamaParts& llama) {
  const int64_t size = settings.flag("use_sliding_window", false) ? read_window(settings, 4096) : 0;
  const int64_t first = settings.integer("max_window_layers", 0, kMaxLayers, 28);
  const auto slides = [first](int layer) { return layer >= first; };
  for (const int64_t window : place_windows(settings, llama.layers, size, slides)) {
    llama.attention.window = window;
    llama.add_layer();
  }
  return llama.finish();
}

}  // namespace

ModelConfig configure_qwen2(const JsonObject& settings) {
  LlamaParts llama = read_qwen_parts(settings, 0);
  llama.set_attention_biases(true, false);
  return with_qwen_windows(settings, llama);
}

ModelConfig configure_qwen3(const JsonObject& settings) {
  LlamaParts llama = read_qwen_parts(settings, 128);
  const bool bias = settings.flag("attention_bias", false);
  llama.set_attention_biases(bias, bias);
  llama.attention.query_norm = llama.norm("self_attn.q_norm");
  llama.attention.key_norm = llama.norm("self_attn.k_norm");
  return with_qwen_windows(settings, llama);
}

}  // namespace tiercel
