#pragma once

#include "tiercel/core/json_object.h"
#include "tiercel/model/config.h"

/// Every family: its `model_type`, and the class that `transformers` trains. One without a class
/// occurs only inside a wrapper.
#define TIERCEL_FAMILIES(FAMILY)                          \
  FAMILY(deepseek_v3, "DeepseekV3ForCausalLM")            \
  FAMILY(gemma2, "Gemma2ForCausalLM")                     \
  FAMILY(gemma3_text, "Gemma3ForCausalLM")                \
  FAMILY(gemma4_text, "Gemma4ForCausalLM")                \
  FAMILY(gemma4_unified_text, "Gemma4UnifiedForCausalLM") \
  FAMILY(glm4_moe, "Glm4MoeForCausalLM")                  \
  FAMILY(glm4_moe_lite, "Glm4MoeLiteForCausalLM")         \
  FAMILY(gpt2, "GPT2LMHeadModel")                         \
  FAMILY(gpt_neox, "GPTNeoXForCausalLM")                  \
  FAMILY(gpt_oss, "GptOssForCausalLM")                    \
  FAMILY(granite, "GraniteForCausalLM")                   \
  FAMILY(granitemoe, "GraniteMoeForCausalLM")             \
  FAMILY(lfm2, "Lfm2ForCausalLM")                         \
  FAMILY(llama, "LlamaForCausalLM")                       \
  FAMILY(ministral3, "Ministral3ForCausalLM")             \
  FAMILY(mistral, "MistralForCausalLM")                   \
  FAMILY(mixtral, "MixtralForCausalLM")                   \
  FAMILY(olmo2, "Olmo2ForCausalLM")                       \
  FAMILY(olmo3, "Olmo3ForCausalLM")                       \
  FAMILY(phi3, "Phi3ForCausalLM")                         \
  FAMILY(qwen2, "Qwen2ForCausalLM")                       \
  FAMILY(qwen2_5_vl_text, "")                             \
  FAMILY(qwen3, "Qwen3ForCausalLM")                       \
  FAMILY(qwen3_5_moe_text, "Qwen3_5MoeForCausalLM")       \
  FAMILY(qwen3_5_text, "Qwen3_5ForCausalLM")              \
  FAMILY(qwen3_moe, "Qwen3MoeForCausalLM")                \
  FAMILY(qwen3_next, "Qwen3NextForCausalLM")              \
  FAMILY(qwen3_vl_text, "")                               \
  FAMILY(smollm3, "SmolLM3ForCausalLM")

namespace tiercel {

/// Each reads a config.json, with the defaults that `transformers` gives to absent keys.
#define TIERCEL_DECLARE_FAMILY(type, architecture) \
  ModelConfig configure_##type(const JsonObject& settings);
TIERCEL_FAMILIES(TIERCEL_DECLARE_FAMILY)
#undef TIERCEL_DECLARE_FAMILY

}  // namespace tiercel
