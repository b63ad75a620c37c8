#include "tiercel/model/parts/expert_linear.h"

#include <algorithm>
#include <utility>

#include "tiercel/model/lora.h"

namespace tiercel {
namespace {

/// The stacked matrices of some `experts`, to multiply `rows` by.
Value matrices_for(const Pass& pass, ParameterId parameter, Range experts, const RoutedRows& rows) {
  const Value all = pass.parameters.weights(parameter);
  return rows.selection != nullptr ? pass.program.select(all, *rows.selection, experts) : all;
}

}  // namespace

ExpertLinear ExpertLinear::from_hidden(ParameterTable& table, std::vector<TensorRows> parts) {
  return {table,
          {std::move(parts), Axis::x, table.hidden(), Axis::y, {}, table.keeps_experts_in_place()}};
}

ExpertLinear ExpertLinear::to_hidden(ParameterTable& table, TensorId matrices, Range inputs) {
  return {
      table,
      {{{matrices, table.hidden()}}, Axis::y, inputs, Axis::x, {}, table.keeps_experts_in_place()}};
}

ExpertLinear::ExpertLinear(ParameterTable& table, const MatrixLayout& layout)
    : opens_(layout.col_axis == Axis::y),
      experts_(table.own_experts(layout.parts.front().tensor)),
      bias_(opens_ ? table.add_biases({.parts = table.for_experts(layout.parts, experts_),
                                       .in_place = layout.in_place})
                   : std::nullopt),
      tiles_(table.add_experts(layout)),
      adapter_rank_(table.config().lora.rank),
      adapter_scale_(table.config().lora.scale()),
      factors_(add_factors(table, layout)) {}

std::vector<ExpertLinear::Factors> ExpertLinear::add_factors(ParameterTable& table,
                                                             const MatrixLayout& layout) const {
  const TensorId first = layout.parts.front().tensor;
  if (!is_adapted(table.config(), first)) return {};
  const TensorId a = factor_of(table.tensors()[first], Factor::a, adapter_rank_).id;
  const TensorShape block = table.largest_block(layout);
  std::vector<Factors> factors;
  for (const Range run :
       table.runs_of_experts(experts_, adapter_rank_ * std::max(block.rows, block.cols))) {
    std::vector<TensorBlock> b_blocks;
    for (TensorRows part : table.for_experts(layout.parts, run)) {
      TIERCEL_ASSERT(is_adapted(table.config(), part.tensor));
      part.tensor.factor = Factor::b;
      b_blocks.push_back({part.tensor, part.rows, {0, adapter_rank_}});
    }
    factors.push_back(
        {run, table.add_factor({{a, run.scaled(adapter_rank_), layout.cols}}, layout, Factor::a),
         table.add_factor(std::move(b_blocks), layout, Factor::b)});
  }
  return factors;
}

RowGroups ExpertLinear::groups(Value offsets, Range experts) const {
  return {offsets.slice_cols(Range{experts.begin, experts.end + 1}.shifted(-experts_.begin)),
          static_cast<double>(experts.size()) / static_cast<double>(experts_.size())};
}

Value ExpertLinear::forward(const Pass& pass, Value x, const RoutedRows& rows) const {
  Program& program = pass.program;
  const Value y = program.temporary_like(x, pass.dtype, tiles_.back().rows.end);
  Value biases =
      bias_ ? pass.parameters.weights(*bias_).reshaped(experts_.size(), y.cols) : Value{};
  // The ranks' partial outputs are summed, so just one of them adds the biases.
  if (program.grid().index(Axis::y) != 0) biases = {};
  for (const ExpertTile& tile : tiles_) {
    multiply(
        program, "experts",
        {.a = x,
         .b = matrices_for(pass, tile.parameter, tile.experts, rows),
         .c = y.slice_cols(tile.rows),
         .transpose_b = true,
         .bias = biases.slice_rows(tile.experts.shifted(-experts_.begin)).slice_cols(tile.rows),
         .groups = groups(rows.offsets, tile.experts)});
  }
  const Value reduced = reduce(pass, x, rows);
  for (const Factors& run : factors_) {
    multiply(program, "expert adapter output",
             {.a = reduced,
              .b = matrices_for(pass, run.b, run.experts, rows),
              .c = y,
              .transpose_b = true,
              .addend = y,
              .groups = groups(rows.offsets, run.experts)});
  }
  if (opens_) program.all_reduce("sum outputs", Axis::y, y);
  return y;
}

Value ExpertLinear::reduce(const Pass& pass, Value x, const RoutedRows& rows) const {
  if (factors_.empty()) return {};
  const Value reduced = pass.program.temporary_like(x, pass.dtype, adapter_rank_);
  for (const Factors& run : factors_) {
    multiply(pass.program, "expert adapter input",
             {.a = x,
              .b = matrices_for(pass, run.a, run.experts, rows),
              .c = reduced,
              .transpose_b = true,
              .scale = adapter_scale_,
              .groups = groups(rows.offsets, run.experts)});
  }
  return reduced;
}

Value ExpertLinear::backward(const Pass& pass, const MicroBatch& batch, Value x, Value offsets,
                             Value dy) const {
  Program& program = pass.program;
  const bool sums_over_tiles = tiles_.back().rows.begin > 0;
  const Value sums = program.temporary_like(dy, sums_over_tiles ? DType::f32 : pass.dtype, x.cols);
  for (const ExpertTile& tile : tiles_) {
    const RowGroups own = groups(offsets, tile.experts);
    multiply(program, "expert input gradient",
             {.a = dy.slice_cols(tile.rows),
              .b = pass.parameters.weights(tile.parameter),
              .c = sums,
              .addend = tile.rows.begin == 0 ? Value{} : sums,
              .groups = own});
  }
  const Value dreduced = add_adapter_gradient(pass, dy, offsets, sums);
  const Value dx = program.converted(sums, pass.dtype);
  // This sum travels while the weight gradients are multiplied.
  if (!opens_) program.all_reduce("sum input gradients", Axis::y, dx);
  add_weight_gradients(pass, batch, x, offsets, dy, dreduced);
  return dx;
}

Value ExpertLinear::add_adapter_gradient(const Pass& pass, Value dy, Value offsets,
                                         Value dx) const {
  if (factors_.empty()) return {};
  const Value dreduced = pass.program.temporary_like(dy, pass.dtype, adapter_rank_);
  for (const Factors& run : factors_) {
    multiply(pass.program, "expert adapter output gradient",
             {.a = dy,
              .b = pass.parameters.weights(run.b),
              .c = dreduced,
              .scale = adapter_scale_,
              .groups = groups(offsets, run.experts)});
    multiply(pass.program, "expert adapter input gradient",
             {.a = dreduced,
              .b = pass.parameters.weights(run.a),
              .c = dx,
              .addend = dx,
              .groups = groups(offsets, run.experts)});
  }
  return dreduced;
}

void ExpertLinear::add_weight_gradients(const Pass& pass, const MicroBatch& batch, Value x,
                                        Value offsets, Value dy, Value dreduced) const {
  const auto add = [&](ParameterId parameter, Value left, Value right, Range experts) {
    pass.parameters.add_product(parameter, left, right, groups(offsets, experts));
    if (batch.last) pass.parameters.finish(parameter);
  };
  for (const ExpertTile& tile : tiles_) {
    add(tile.parameter, dy.slice_cols(tile.rows), x, tile.experts);
  }
  const Value reduced = reduce(pass, x, {.offsets = offsets});
  for (const Factors& run : factors_) {
    add(run.a, dreduced, x, run.experts);
    add(run.b, dy, reduced, run.experts);
  }
  if (const Value dbiases = bias_ ? pass.parameters.gradient(*bias_) : Value{}) {
    pass.program.compute(
        {"expert bias gradient"},
        [](Backend& backend, Tensor source, Tensor offsets, Tensor sums) {
          backend.add_group_sums(source, offsets, sums);
        },
        in(dy), in(offsets), inout(dbiases.reshaped(experts_.size(), dy.cols)));
    if (batch.last) pass.parameters.finish(*bias_);
  }
}

}  // namespace tiercel
