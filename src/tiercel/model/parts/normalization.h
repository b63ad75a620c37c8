#pragma once

#include <optional>

#include "tiercel/model/parts/pass.h"

namespace tiercel {

struct Normalized {
  Value y;
  Value stats;
};

/// A layer norm or an RMS norm.
class Normalization {
 public:
  /// Over the hidden axis, which is split on Y.
  static Normalization over_hidden(ParameterTable& table, TensorId tensor,
                                   const NormConfig& config);
  /// Over each of the attention heads, which are split on X.
  static Normalization over_heads(ParameterTable& table, TensorId tensor, const NormConfig& config);

  Normalized forward(const Pass& pass, Value x) const;
  /// Writes the gradient of `x` plus the optional `addend` to `dx`, which may be `addend` or `dy`.
  void backward(const Pass& pass, const MicroBatch& batch, Value x, Value stats, Value dy, Value dx,
                Value addend = {}) const;

 private:
  /// What Norm has besides tensors.
  struct Settings {
    NormKind kind;
    float epsilon;
    int64_t width;

    Norm with(Tensor x, Tensor weight, Tensor stats, Tensor sums) const {
      return {kind, epsilon, width, x, weight, stats, sums};
    }
  };

  Normalization(Settings settings, bool split, ParameterId weight)
      : settings_(settings), split_(split), weight_(weight) {}

  Settings settings_;
  bool split_;  ///< Whether other ranks hold a part of each row.
  ParameterId weight_;
  std::optional<ParameterId> bias_;
};

}  // namespace tiercel
