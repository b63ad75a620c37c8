#include "tiercel/model/families/families.h"
#include "tiercel/model/families/llama_parts.h"

namespace tiercel {

/// Llama with four constant factors.
ModelConfig configure_granite(const JsonObject& settings) {
  LlamaParts llama = read_llama_parts(settings, {});
  read_llama_biases(settings, llama);
  llama.model.embedding.scale = read_multiplier(settings, "embedding_multiplier");
  llama.attention.scale = read_multiplier(settings, "attention_multiplier");
  llama.attention_block.scale = read_multiplier(settings, "residual_multiplier");
  llama.mlp_block.scale = llama.attention_block.scale;
  llama.model.head.scale = 1 / read_multiplier(settings, "logits_scaling");
  return llama.finish();
}

}  // namespace tiercel
