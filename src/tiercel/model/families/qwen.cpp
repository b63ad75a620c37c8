#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "tiercel/model/families/families.h"
#include "tiercel/model/families/mixture_parts.h"
#include "tiercel/model/families/unread_settings.h"

namespace tiercel {
namespace {

LlamaParts read_qwen_parts(const JsonObject& settings, int64_t default_head_dim) {
  return read_llama_parts(settings, {.vocabulary = 151936,
                                     .mlp = 22016,
                                     .kv_heads = 32,
                                     .head_dim = default_head_dim,
                                     .max_positions = 32768});
}

ModelConfig with_qwen_windows(const JsonObject& settings, LlamaParts& llama,
                              int64_t usual_first = 28) {
  // Releases give a window that is switched off. The other key concerns images.
  settings.pass_over({"sliding_window", "use_mrope"});
  const int64_t size = settings.flag("use_sliding_window", false) ? read_window(settings, 4096) : 0;
  const int64_t first = settings.integer("max_window_layers", 0, kMaxLayers, usual_first);
  const auto slides = [first](int layer) { return layer >= first; };
  for (const int64_t window : place_windows(settings, llama.layers, size, slides)) {
    llama.attention.window = window;
    llama.add_layer();
  }
  return llama.finish();
}

void read_qwen3_attention(const JsonObject& settings, LlamaParts& llama) {
  read_attention_bias(settings, llama);
  llama.add_head_norms();
}

/// The text model of a Qwen-VL may be saved as a plain Qwen, where absent keys mean other sizes.
void spell_out_sizes(LlamaParts& llama) {
  const auto spell = [&](const char* key, auto value) {
    llama.model.spelled_out[key] = fmt::format("{}", value);
  };
  spell("vocab_size", llama.model.vocabulary);
  spell("hidden_size", llama.model.hidden);
  spell("intermediate_size", llama.mlp.width);
  spell("num_hidden_layers", llama.layers);
  spell("num_attention_heads", llama.attention.heads);
  spell("num_key_value_heads", llama.attention.kv_heads);
  spell("max_position_embeddings", llama.model.max_positions);
  spell("rms_norm_eps", fmt::format("{:e}", llama.model.head.norm.epsilon));
}

}  // namespace

ModelConfig configure_qwen2(const JsonObject& settings) {
  LlamaParts llama = read_qwen_parts(settings, 0);
  llama.set_attention_biases(true, false);
  return with_qwen_windows(settings, llama);
}

ModelConfig configure_qwen3(const JsonObject& settings) {
  LlamaParts llama = read_qwen_parts(settings, 128);
  read_qwen3_attention(settings, llama);
  return with_qwen_windows(settings, llama);
}

ModelConfig configure_qwen3_moe(const JsonObject& settings) {
  LlamaParts llama = read_llama_parts(settings, {.vocabulary = 151936,
                                                 .hidden = 2048,
                                                 .mlp = 6144,
                                                 .layers = 24,
                                                 .kv_heads = 4,
                                                 .max_positions = 32768});
  read_qwen3_attention(settings, llama);
  allow_repeated(settings, "use_qk_norm", true);
  if (settings.flag("use_sliding_window", false)) {
    llama.attention.window = read_window(settings, 4096);  // In all layers, unlike Qwen3.
  } else {
    settings.pass_over({"sliding_window", "max_window_layers"});
  }
  ExpertsConfig experts = read_experts(
      settings, {.count = 128, .chosen = 8, .width = 768, .count_alias = "num_local_experts"},
      llama);
  experts.router.rule.renormalize = settings.flag("norm_topk_prob", false);
  return finish_with_experts(settings, llama, experts, read_sparse_layers(settings));
}

ModelConfig configure_qwen2_5_vl_text(const JsonObject& settings) {
  LlamaParts llama = read_llama_parts(settings, {.vocabulary = 152064,
                                                 .hidden = 8192,
                                                 .mlp = 29568,
                                                 .layers = 80,
                                                 .heads = 64,
                                                 .kv_heads = 8,
                                                 .max_positions = 32768,
                                                 .norm_epsilon = 1e-5,
                                                 .rope = RopeDefaults{1e6}});
  llama.set_attention_biases(true, false);
  spell_out_sizes(llama);
  if (!settings.has("max_window_layers")) llama.model.spelled_out["max_window_layers"] = "80";
  return with_qwen_windows(settings, llama, 80);
}

ModelConfig configure_qwen3_vl_text(const JsonObject& settings) {
  LlamaParts llama = read_llama_parts(settings, {.vocabulary = 151936,
                                                 .mlp = 22016,
                                                 .kv_heads = 32,
                                                 .head_dim = 128,
                                                 .max_positions = 128000,
                                                 .rope = RopeDefaults{5e5}});
  read_qwen3_attention(settings, llama);
  if (settings.flag("use_sliding_window", false)) {
    settings.refuse("use_sliding_window", "but this family has no windows. Set it to false.");
  }
  spell_out_sizes(llama);
  return llama.finish();
}

}  // namespace tiercel
