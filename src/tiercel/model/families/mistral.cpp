#include "tiercel/model/families/families.h"
#include "tiercel/model/families/llama_parts.h"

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

}  // namespace tiercel
