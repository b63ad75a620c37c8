#pragma once

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "tiercel/backend/operations.h"

namespace tiercel {

/// What may differ from one layer's attention to the next.
struct LayerConfig {
  int64_t window = 0;  ///< 0 is no limit.
  float attention_scale = 1;
};

enum class Role : uint8_t;

/// The layer and role of each matrix that has an adapter.
using LoraTargets = std::set<std::pair<int, Role>>;

/// The ids whose rows an adapter replaces with its own: peft's `trainable_token_indices`.
struct TrainedTokens {
  std::vector<int64_t> embedding;
  std::vector<int64_t> head;  ///< Empty if the head is tied, and so shares the embedding's.
};

/// Low-rank adapters: a target W acts as W + scale · B · A.
struct LoraConfig {
  int64_t rank = 0;  ///< 0 for none.
  double alpha = 0;
  bool rank_stabilized = false;  ///< peft's `use_rslora`.
  LoraTargets targets;
  TrainedTokens tokens;

  explicit operator bool() const { return rank > 0; }
  float scale() const {
    const auto divisor = static_cast<double>(rank > 0 ? rank : 1);
    return static_cast<float>(alpha / (rank_stabilized ? std::sqrt(divisor) : divisor));
  }
};

/// The one decoder, as a model family configures it.
struct ModelConfig {
  std::string family;  ///< The `model_type` of config.json.
  std::vector<LayerConfig> layers;
  int64_t hidden = 0;
  int64_t mlp = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t vocabulary = 0;
  int64_t max_positions = 0;
  /// Looking this token up adds nothing to its row's gradient; a tied head still does. -1 for none.
  int64_t padding_token = -1;

  NormKind norm = NormKind::rms;  ///< Layer norms have a bias.
  float norm_epsilon = 0;
  ActivationKind activation = ActivationKind::silu;
  bool gated_mlp = true;
  bool qkv_bias = false;
  bool attention_output_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;  ///< An RMS norm over each query and key head.
  bool tied_embeddings = false;
  /// Radians a position for each pair of a head, scaling applied. Empty for learned positions.
  std::vector<float> rope_frequencies;

  // These two come from the job, and never from config.json.
  bool frozen = false;  ///< Whether training leaves the model's own tensors as they are.
  LoraConfig lora;

  float initializer_range = 0.02F;
  std::vector<std::string> warnings;  ///< Settings that are knowingly not applied.
  /// The most values in a tile of a matrix. 0 leaves that to the model's size.
  int64_t tile_values = 0;
};

/// Reads `folder`/config.json. Throws a UserError that names any setting which would change the
/// arithmetic and is not implemented.
ModelConfig read_model_config(const std::filesystem::path& folder);

}  // namespace tiercel
