#pragma once

#include <optional>
#include <vector>

#include "tiercel/model/parts/adapter.h"

namespace tiercel {

/// y = x · Wᵀ + bias, with W's outputs split on one axis and its inputs on another (AxoNN).
/// Several matrices with the same input may be stacked into one, and any may have an adapter.
class Linear {
 public:
  /// The matrices that open a body, stacked. Their outputs are split on X, as `parts` say. They all
  /// have a bias, or none has.
  static Linear from_hidden(ParameterTable& table, std::vector<TensorRows> parts);
  /// The matrix that closes it, of which this rank has these `inputs`. It swaps X and Y back.
  static Linear to_hidden(ParameterTable& table, TensorId matrix, Range inputs);

  /// The result has the pass's dtype, or is f32 when it is added to a `residual`.
  Value forward(const Pass& pass, Value x, Value residual = {}) const;
  /// Adds to the gradients of the parameters, and returns that of `x`.
  Value backward(const Pass& pass, const MicroBatch& batch, Value x, Value dy) const;

 private:
  Linear(ParameterTable& table, const MatrixLayout& layout);

  void project(const Pass& pass, Value x, Value y, Value addend) const;
  /// In f32 if it is a sum over tiles.
  Value input_gradient(const Pass& pass, Value dy, int64_t inputs) const;

  Axis input_axis_;
  Axis output_axis_;
  std::optional<ParameterId> bias_;
  std::vector<Tile> tiles_;
  Adapter adapter_;
};

}  // namespace tiercel
