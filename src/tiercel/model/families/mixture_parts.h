#pragma once

#include <string_view>

#include "tiercel/model/blocks/experts.h"
#include "tiercel/model/families/llama_parts.h"

// What the mixtures of experts add to a Llama's parts.

namespace tiercel {

/// The keys of a family's experts, and what they mean when absent. 0 is a key that must be given.
struct ExpertsDefaults {
  int64_t count = 0;
  int64_t chosen = 0;
  int64_t width = 0;
  double router_loss = 0.001;  ///< 0 where the class of `transformers` adds no such loss.
  std::string_view count_key = "num_experts";
  std::string_view count_alias;  ///< Another name that `transformers` takes for that key.
  std::string_view chosen_key = "num_experts_per_tok";
  /// Empty if an expert is as wide as the MLP.
  std::string_view width_key = "moe_intermediate_size";
};

/// Experts with the usual names, whose router renormalizes a softmax. Also sets the weight of the
/// model's load-balancing loss.
ExpertsConfig read_experts(const JsonObject& settings, const ExpertsDefaults& defaults,
                           LlamaParts& llama);

/// Gives `experts` another module for gate and up, and one for down. Files hold them only stacked.
void name_stacked_experts(ExpertsConfig& experts, std::string_view gate_and_up,
                          std::string_view down);

/// Qwen's rule for which layers have experts: `decoder_sparse_step` and `mlp_only_layers`.
LayerRule read_sparse_layers(const JsonObject& settings);

/// Refuses the routing settings of other families, unless they say what `experts` do anyway. Those
/// that the family has read are left alone, so call it last.
void refuse_other_routing(const JsonObject& settings, const ExpertsConfig& experts);

/// Does that, and finishes the model with `experts` in place of the MLP in the `sparse` layers, or
/// else in all.
ModelConfig finish_with_experts(const JsonObject& settings, LlamaParts& llama,
                                const ExpertsConfig& experts, const LayerRule& sparse = {});

}  // namespace tiercel
