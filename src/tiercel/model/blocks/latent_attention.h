#pragma once

#include "tiercel/model/block_config.h"
#include "tiercel/model/rotary_config.h"

namespace tiercel {

/// Multi-head latent attention (DeepSeek-AI, "DeepSeek-V2", 2024). Each head's keys and values are
/// projected from one narrow latent vector a token, and the keys of all heads end in the same
/// rotated columns. The heads are split on X, and every rank has the latents whole.
struct LatentAttentionConfig final : BodyConfig {
  int64_t heads = 0;
  int64_t query_rank = 0;  ///< `q_lora_rank`, or 0 if the queries come straight from the input.
  int64_t latent_dim = 0;  ///< `kv_lora_rank`
  int64_t plain_dim = 0;   ///< `qk_nope_head_dim`: the first columns of a query or a key.
  int64_t rotary_dim = 0;  ///< `qk_rope_head_dim`: their last columns.
  int64_t value_dim = 0;
  float scale = 1;              ///< Of the scores.
  RotaryConfig rotary;          ///< With a frequency for each pair of `rotary_dim`.
  bool adjacent_pairs = false;  ///< `rope_interleave`, as in Rotation.

  /// Unused without a `query_rank`, like the next. It has a bias if `latent` has one.
  Projection query_latent;
  NormConfig query_norm;
  Projection query;
  Projection latent;  ///< To the latent, and then the keys' rotated columns.
  NormConfig latent_norm;
  Projection key_value;  ///< For each head, its key's plain columns and then its value. No bias.
  Projection output;

  int64_t key_dim() const { return plain_dim + rotary_dim; }

  std::string_view kind() const override { return "latent_attention"; }
  NormRoles norm_roles() const override;
  void declare(TensorDeclarer& tensors) const override;
  void list(BlockSettings& settings) const override;
  int64_t most_parts() const override { return heads; }
  void widen(Workload& workload, int parts) const override;
  std::unique_ptr<Body> build(Assembly& assembly, int layer) const override;
};

}  // namespace tiercel
