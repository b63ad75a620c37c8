#include "tiercel/model/blocks/layer_inputs.h"

#include <fmt/core.h>

#include <cmath>
#include <numbers>
#include <numeric>

#include "tiercel/model/ends.h"
#include "tiercel/model/parts/elementwise.h"

namespace tiercel {
namespace {

constexpr float kHalfRoot = std::numbers::sqrt2_v<float> / 2;
constexpr const char* kEmbedded = "embedding";

/// Dividing the input of an RMS norm by √hidden is the same as multiplying its epsilon by hidden.
NormConfig for_undivided_input(NormConfig norm, int64_t hidden) {
  norm.epsilon *= static_cast<float>(hidden);
  return norm;
}

}  // namespace

std::string layer_input_name(int layer) { return fmt::format("input of layer {}", layer); }

LayerInputs::LayerInputs(ParameterTable& table, const LayerInputsConfig& config)
    : layers_(static_cast<int>(table.config().layers.size())),
      width_(config.width),
      all_columns_(config.columns(layers_)),
      padding_token_(table.config().padding_token),
      own_(table.grid().share(Axis::x, width_)),
      projected_(table.grid().share(Axis::x, all_columns_)),
      table_(table, {kLayerInputTable}),
      first_after_table_(table.next_id()),
      projection_(Linear::from_hidden(table, {{{kLayerInputProjection}, projected_}})),
      norm_(Normalization::over_runs(table, {kLayerInputNorm},
                                     for_undivided_input(config.norm, table.config().hidden))),
      end_(table.next_id()) {}

std::vector<ParameterId> LayerInputs::weights_of_backward() const {
  std::vector<ParameterId> ids(end_ - first_after_table_);
  std::iota(ids.begin(), ids.end(), first_after_table_);
  return ids;
}

float LayerInputs::table_scale() const { return std::sqrt(static_cast<float>(width_)); }

Value LayerInputs::project(const Pass& pass, Value x) const {
  const Value own = projection_.forward(pass, x);
  if (own.cols == all_columns_) return own;
  const Value all = pass.program.temporary_like(x, pass.dtype, all_columns_);
  pass.program.zero(all);
  pass.program.copy(own, all.slice_cols(projected_));
  pass.program.all_reduce("share layer inputs", Axis::x, all);
  return all;
}

std::vector<Value> LayerInputs::look_up(const Pass& pass, std::span<const MicroBatch> batches,
                                        OwnerAccess* owners) const {
  Program& program = pass.program;
  std::vector<Value> found;
  if (owners != nullptr) found = look_up_at_owners(program, *owners, table_, batches);
  std::vector<Value> rows;
  std::vector<Value> own_columns;
  for (size_t i = 0; i < batches.size(); ++i) {
    rows.push_back(row_for_each(program, batches[i].ids, DType::f32, all_columns_));
    program.zero(rows.back());
    own_columns.push_back(rows.back().slice_cols(table_.cols));
    if (owners != nullptr) program.copy(found[i], own_columns.back());
  }
  if (owners == nullptr) table_.look_up(pass, &MicroBatch::ids, batches, own_columns);
  return rows;
}

void LayerInputs::forward(const Pass& pass, std::span<const MicroBatch> batches,
                          std::span<const Value> embedded, OwnerAccess* owners) const {
  Program& program = pass.program;
  const std::vector<Value> rows = look_up(pass, batches, owners);
  for (size_t i = 0; i < batches.size(); ++i) {
    for (const Axis axis : {Axis::x, Axis::y}) program.all_reduce("sum embeddings", axis, rows[i]);
    const Value projected = project(pass, program.converted(embedded[i], pass.dtype));
    const Value normalized = norm_.forward(pass, projected).y;
    auto& handed = batches[i].handovers->values;
    handed[kEmbedded] = embedded[i];
    // A chunk for each layer, so that a layer does not bring the others' inputs into memory.
    for (int layer = 0; layer < layers_; ++layer) {
      const Range columns = columns_of(layer);
      const Value sum = scaled(program, rows[i].slice_cols(columns), table_scale(), DType::f32);
      add_residual(program, normalized.slice_cols(columns), sum);
      handed[layer_input_name(layer)] = scaled(program, sum, kHalfRoot, pass.dtype);
    }
  }
}

Value LayerInputs::gradient_of_sum(const Pass& pass, const MicroBatch& batch) const {
  Program& program = pass.program;
  const Value all = row_for_each(program, batch.ids, pass.dtype, all_columns_);
  program.zero(all);
  for (int layer = 0; layer < layers_; ++layer) {
    program.copy(batch.handovers->gradients.at(layer_input_name(layer)),
                 all.slice_cols(columns_of(layer)));
  }
  program.all_reduce("share layer input gradients", Axis::x, all);
  return scaled(program, all, kHalfRoot, DType::f32);
}

void LayerInputs::backward(const Pass& pass, std::span<const MicroBatch> batches,
                           std::span<const Value> dembedded, OwnerAccess* owners) const {
  Program& program = pass.program;
  std::vector<Value> drows;
  for (size_t i = 0; i < batches.size(); ++i) {
    // The projection is far less work than any one layer, and far more memory.
    program.set_phase(Phase::recompute);
    const Value x = program.converted(batches[i].handovers->values.at(kEmbedded), pass.dtype);
    const Value projected = project(pass, x);
    const Value stats = norm_.forward(pass, projected).stats;
    program.set_phase(Phase::backward);

    const Value dsum = gradient_of_sum(pass, batches[i]);
    const Value dprojected = program.temporary_like(dsum, pass.dtype, dsum.cols);
    norm_.backward(pass, batches[i], projected, stats, dsum, dprojected);
    drows.push_back(scaled(program, dsum.slice_cols(table_.cols), table_scale(), DType::f32));
    const Value dx = projection_.backward(pass, batches[i], x, dprojected.slice_cols(projected_));
    add_residual(program, dx, dembedded[i]);
  }
  if (owners != nullptr) {
    look_up_at_owners_backward(program, *owners, table_, padding_token_, batches, drows);
  } else {
    table_.look_up_backward(pass, padding_token_, &MicroBatch::ids, batches, drows);
  }
}

}  // namespace tiercel
