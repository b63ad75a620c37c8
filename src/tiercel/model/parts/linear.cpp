#include "tiercel/model/parts/linear.h"

#include <utility>

#include "tiercel/model/parts/elementwise.h"
#include "tiercel/model/parts/matmul.h"

namespace tiercel {

Linear Linear::from_hidden(ParameterTable& table, std::vector<TensorRows> parts) {
  return {table, {std::move(parts), Axis::x, table.hidden(), Axis::y}};
}

Linear Linear::to_hidden(ParameterTable& table, TensorId matrix, Range inputs) {
  return {table, {{{matrix, table.hidden()}}, Axis::y, inputs, Axis::x}};
}

Linear Linear::to_whole(ParameterTable& table, const std::vector<TensorId>& matrices) {
  std::vector<TensorRows> parts;
  for (const TensorId id : matrices) parts.push_back({id, table.tensors()[id].whole().rows});
  return {table, {std::move(parts), Axis::x, table.hidden(), Axis::y, Axis::x}};
}

Linear Linear::from_whole(ParameterTable& table, std::vector<TensorRows> parts) {
  const Range inputs = table.tensors()[parts.front().tensor].whole().cols;
  return {table, {std::move(parts), Axis::x, inputs, Axis::y, Axis::y}};
}

Linear::Linear(ParameterTable& table, const MatrixLayout& layout)
    : input_axis_(layout.split_axis(layout.col_axis)),
      output_axis_(layout.split_axis(layout.row_axis)),
      bias_(table.add_biases(layout)),
      tiles_(table.add_matrix(layout)),
      adapter_(table, layout) {}

Value Linear::forward(const Pass& pass, Value x, Value residual) const {
  Program& program = pass.program;
  if (residual && (!input_axis_ || program.grid().size(*input_axis_) == 1)) {
    const Value y = program.temporary_like(x, DType::f32, tiles_.back().rows.end);
    project(pass, x, y, residual);
    return y;
  }
  Value y = summed_outputs(pass, x, pass.dtype);
  if (!residual) return y;
  y = program.converted(y, DType::f32);
  add_residual(program, residual, y);
  return y;
}

Value Linear::forward_in_f32(const Pass& pass, Value x) const {
  return summed_outputs(pass, x, DType::f32);
}

Value Linear::summed_outputs(const Pass& pass, Value x, DType dtype) const {
  const Value y = pass.program.temporary_like(x, dtype, tiles_.back().rows.end);
  project(pass, x, y, {});
  if (input_axis_) pass.program.all_reduce("sum outputs", *input_axis_, y);
  return y;
}

void Linear::project(const Pass& pass, Value x, Value y, Value addend) const {
  Value bias = bias_ ? pass.parameters.weights(*bias_) : Value{};
  // The ranks' partial outputs are summed, so just one of them adds the bias.
  if (input_axis_ && pass.program.grid().index(*input_axis_) != 0) bias = {};
  for (const Tile& tile : tiles_) {
    multiply(pass.program, "linear",
             {.a = x,
              .b = pass.parameters.weights(tile.parameter),
              .c = y.slice_cols(tile.rows),
              .transpose_b = true,
              .bias = bias.slice_cols(tile.rows),
              .addend = addend.slice_cols(tile.rows)});
  }
  if (adapter_) adapter_.forward(pass, x, y);
}

Value Linear::backward(const Pass& pass, const MicroBatch& batch, Value x, Value dy) const {
  const Value sums = input_gradient(pass, dy, x.cols);
  const Value dreduced = adapter_ ? adapter_.add_input_gradient(pass, dy, sums) : Value{};
  const Value dx = pass.program.converted(sums, pass.dtype);
  // This sum travels while the weight gradients are multiplied.
  if (output_axis_) pass.program.all_reduce("sum input gradients", *output_axis_, dx);
  for (const Tile& tile : tiles_) {
    pass.parameters.add_product(tile.parameter, dy.slice_cols(tile.rows), x, {});
    if (batch.last) pass.parameters.finish(tile.parameter);
  }
  if (adapter_) adapter_.add_weight_gradients(pass, batch, x, dy, dreduced);
  if (const Value dbias = bias_ ? pass.parameters.gradient(*bias_) : Value{}) {
    add_column_sums(pass.program, "bias gradient", dy, dbias);
    if (batch.last) pass.parameters.finish(*bias_);
  }
  return dx;
}

Value Linear::input_gradient(const Pass& pass, Value dy, int64_t inputs) const {
  const Value dx =
      pass.program.temporary_like(dy, tiles_.size() == 1 ? pass.dtype : DType::f32, inputs);
  for (const Tile& tile : tiles_) {
    multiply(pass.program, "input gradient",
             {.a = dy.slice_cols(tile.rows),
              .b = pass.parameters.weights(tile.parameter),
              .c = dx,
              .addend = tile.rows.begin == 0 ? Value{} : dx});
  }
  return dx;
}

}  // namespace tiercel
