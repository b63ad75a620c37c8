#include "tiercel/model/families/families.h"
#include "tiercel/model/families/mixture_parts.h"

namespace tiercel {
namespace {

/// Llama with four constant factors.
LlamaParts read_granite_parts(const JsonObject& settings) {
  LlamaParts llama = read_llama_parts(settings, {});
  llama.model.embedding.scale = read_multiplier(settings, "embedding_multiplier");
  llama.attention.scale = read_multiplier(settings, "attention_multiplier");
  llama.attention_block.scale = read_multiplier(settings, "residual_multiplier");
  llama.mlp_block.scale = llama.attention_block.scale;
  llama.model.head.scale = 1 / read_multiplier(settings, "logits_scaling");
  return llama;
}

}  // namespace

ModelConfig configure_granite(const JsonObject& settings) {
  LlamaParts llama = read_granite_parts(settings);
  read_llama_biases(settings, llama);
  return llama.finish();
}

ModelConfig configure_granitemoe(const JsonObject& settings) {
  LlamaParts llama = read_granite_parts(settings);
  read_attention_bias(settings, llama);
  ExpertsConfig experts = read_experts(
      settings, {.count = 8, .chosen = 2, .count_key = "num_local_experts", .width_key = ""},
      llama);
  experts.router.projection = {"block_sparse_moe.router"};
  name_stacked_experts(experts, "block_sparse_moe.experts.gate_up_proj",
                       "block_sparse_moe.experts.down_proj");
  llama.model.released_names = {
      {"block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"},
      {"block_sparse_moe.experts.down_proj", "block_sparse_moe.output_linear.weight"},
      {"block_sparse_moe.router.weight", "block_sparse_moe.router.layer.weight"}};
  return finish_with_experts(settings, llama, experts);
}

}  // namespace tiercel
