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
  /// Small matrices, stacked, whose outputs every rank gets whole. Their `backward` takes the whole
  /// gradient of those.
  static Linear to_whole(ParameterTable& table, const std::vector<TensorId>& matrices);
  /// Stacked matrices whose inputs every rank has whole, with their outputs split on X.
  static Linear from_whole(ParameterTable& table, std::vector<TensorRows> parts);

  /// The result has the pass's dtype, or is f32 when it is added to a `residual`.
  Value forward(const Pass& pass, Value x, Value residual = {}) const;
  /// The same without a residual, and never rounded.
  Value forward_in_f32(const Pass& pass, Value x) const;
  /// Adds to the gradients of the parameters, and returns that of `x`.
  Value backward(const Pass& pass, const MicroBatch& batch, Value x, Value dy) const;

  const std::vector<Tile>& tiles() const { return tiles_; }
  const Adapter& adapter() const { return adapter_; }

 private:
  Linear(ParameterTable& table, const MatrixLayout& layout);

  void project(const Pass& pass, Value x, Value y, Value addend) const;
  /// In f32 if it is a sum over tiles.
  Value input_gradient(const Pass& pass, Value dy, int64_t inputs) const;
  Value summed_outputs(const Pass& pass, Value x, DType dtype) const;

  std::optional<Axis> input_axis_;  ///< Absent if the inputs are whole, like the next.
  std::optional<Axis> output_axis_;
  std::optional<ParameterId> bias_;
  std::vector<Tile> tiles_;
  Adapter adapter_;
};

}  // namespace tiercel
