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
  /// The same, if there is one.
  static std::optional<Normalization> over_hidden(ParameterTable& table, TensorId tensor,
                                                  const std::optional<NormConfig>& config);
  /// Over each of the heads, which are split on X.
  static Normalization over_heads(ParameterTable& table, TensorId tensor, const NormConfig& config);
  /// The same without a weight.
  static Normalization over_heads(int64_t head_dim, float epsilon);
  /// Over all heads at once, of which this rank has the columns `own`.
  static Normalization across_heads(ParameterTable& table, TensorId tensor,
                                    const NormConfig& config, Range own);
  /// Over each run of as many columns as it has weights, in rows that every rank has whole.
  static Normalization over_runs(ParameterTable& table, TensorId tensor, const NormConfig& config);

  Normalized forward(const Pass& pass, Value x) const;
  /// Writes the gradient of `x` plus the optional `addend` to `dx`, which may be `addend` or `dy`.
  void backward(const Pass& pass, const MicroBatch& batch, Value x, Value stats, Value dy, Value dx,
                Value addend = {}) const;

 private:
  /// What Norm has besides tensors.
  struct Settings {
    NormKind kind;
    float epsilon;
    float weight_offset;
    int64_t width;

    Norm with(Tensor x, Tensor weight, Tensor stats, Tensor sums) const {
      return {kind, epsilon, width, x, weight, stats, sums, weight_offset};
    }
  };

  Normalization(const NormConfig& config, int64_t width, std::optional<ParameterId> weight)
      : settings_{config.kind, config.epsilon, config.weight_offset, width}, weight_(weight) {}

  Normalization split_on(const Grid& grid, Axis axis) &&;
  Value weight(const Pass& pass) const;

  Settings settings_;
  std::optional<Axis> split_on_;  ///< Where other ranks hold a part of each row.
  std::optional<ParameterId> weight_;
  std::optional<ParameterId> bias_;
};

}  // namespace tiercel
