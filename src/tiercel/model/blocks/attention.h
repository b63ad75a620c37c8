#pragma once

#include <vector>

#include "tiercel/model/block_config.h"

namespace tiercel {

/// Causal self-attention, with its heads split on X.
struct AttentionConfig final : BodyConfig {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t window = 0;  ///< 0 is no limit.
  float scale = 1;     ///< Of the scores.
  /// Radians a position for each pair of a head. Empty if it does not rotate.
  std::vector<float> rotary;

  Projection query;  ///< It and the next two all have a bias, or none has.
  Projection key;
  Projection value;
  Projection output;
  std::optional<NormConfig> query_norm;  ///< An RMS norm over each head, like the next.
  std::optional<NormConfig> key_norm;

  std::string_view kind() const override { return "attention"; }
  NormRoles norm_roles() const override;
  void declare(TensorDeclarer& tensors) const override;
  void list(BlockSettings& settings) const override;
  int64_t most_parts() const override;
  void widen(Workload& workload, int parts) const override;
  std::unique_ptr<Body> build(Assembly& assembly, int layer) const override;
};

}  // namespace tiercel
