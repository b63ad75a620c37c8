#include "tiercel/model/families/families.h"
#include "tiercel/model/families/mixture_parts.h"

namespace tiercel {

ModelConfig configure_mistral(const JsonObject& settings) {
  LlamaParts llama =
      read_llama_parts(settings, {.mlp = 14336, .kv_heads = 8, .max_positions = 131072});
  const auto always = [](int /*layer*/) { return true; };
  for (const int64_t window :
       place_windows(settings, llama.layers, read_window(settings, 4096), always)) {
    llama.attention.window = window;
    llama.add_layer();
  }
  return llama.finish();
}

ModelConfig configure_mixtral(const JsonObject& settings) {
  LlamaParts llama = read_llama_parts(settings, {.mlp = 14336,
                                                 .kv_heads = 8,
                                                 .max_positions = 131072,
                                                 .norm_epsilon = 1e-5,
                                                 .rope = RopeDefaults{1e6}});
  llama.attention.window = read_window(settings, 0);
  ExpertsConfig experts = read_experts(
      settings, {.count = 8, .chosen = 2, .count_alias = "num_local_experts", .width_key = ""},
      llama);
  experts.gate.of_one_expert = "w1";
  experts.down.of_one_expert = "w2";
  experts.up.of_one_expert = "w3";
  llama.model.released_names = {{".mlp.", ".block_sparse_moe."}};
  return finish_with_experts(settings, llama, experts);
}

}  // namespace tiercel
