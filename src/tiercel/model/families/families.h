#pragma once

#include "tiercel/core/json_object.h"
#include "tiercel/model/config.h"

/// Every family: its `model_type`, and the class that `transformers` trains.
#define TIERCEL_FAMILIES(FAMILY)        \
  FAMILY(gpt2, "GPT2LMHeadModel")       \
  FAMILY(granite, "GraniteForCausalLM") \
  FAMILY(llama, "LlamaForCausalLM")     \
  FAMILY(mistral, "MistralForCausalLM") \
  FAMILY(qwen2, "Qwen2ForCausalLM")     \
  FAMILY(qwen3, "Qwen3ForCausalLM")     \
  FAMILY(smollm3, "SmolLM3ForCausalLM")

namespace tiercel {

/// Each reads a config.json, with the defaults that `transformers` gives to absent keys.
#define TIERCEL_DECLARE_FAMILY(type, architecture) \
  ModelConfig configure_##type(const JsonObject& settings);
TIERCEL_FAMILIES(TIERCEL_DECLARE_FAMILY)
#undef TIERCEL_DECLARE_FAMILY

}  // namespace tiercel
