#include "tiercel/model/parts/parameters.h"

#include <algorithm>
#include <utility>

#include "tiercel/core/error.h"

namespace tiercel {
namespace {

// A tile is a small part of any model, and yet large enough for matmuls at full speed.
constexpr int64_t kFewestTilesInModel = 32;
constexpr int64_t kMostTileRows = 4096;
constexpr int64_t kFewestTileRows = 16;
constexpr int64_t kTileRowAlignment = 64;
constexpr int64_t kTilesOfAllExperts = 512;
/// Its update has to fit in memory, and takes up to 4 GiB.
constexpr int64_t kLargestTileOfExperts = int64_t{1} << 28;

/// The blocks that cover some `rows` of the stack that `parts` form.
std::vector<TensorBlock> stacked_blocks(const std::vector<TensorRows>& parts, Range rows,
                                        Range cols) {
  std::vector<TensorBlock> blocks;
  int64_t top = 0;
  for (const TensorRows& part : parts) {
    const Range inside = rows.intersect({top, top + part.rows.size()});
    if (!inside.empty()) {
      blocks.push_back({part.tensor, inside.shifted(part.rows.begin - top), cols});
    }
    top += part.rows.size();
  }
  return blocks;
}

int64_t stacked_rows(const std::vector<TensorRows>& parts) {
  int64_t rows = 0;
  for (const TensorRows& part : parts) rows += part.rows.size();
  return rows;
}

Range tile_rows(int64_t rows, int64_t tiles, int64_t index) {
  const int64_t unit = rows >= 2 * kTileRowAlignment * tiles ? kTileRowAlignment : 1;
  return even_part(ceil_div(rows, unit), tiles, index).scaled(unit).intersect({0, rows});
}

}  // namespace

int64_t tile_values_of(const ModelConfig& config) {
  if (config.tile_values > 0) return config.tile_values;
  return std::max(
      std::min(parameter_count(config) / kFewestTilesInModel, kMostTileRows * config.hidden),
      tile_values_for_experts(config));
}

int64_t tile_values_for_experts(const ModelConfig& config) {
  std::vector<TensorSpec> tensors = tensors_of(config);
  std::erase_if(tensors, [](const TensorSpec& tensor) { return tensor.experts == 0; });
  return std::min(value_count(tensors) / kTilesOfAllExperts, kLargestTileOfExperts);
}

int64_t Parameter::rows() const {
  int64_t total = 0;
  for (const TensorBlock& block : blocks) total += block.rows.size();
  return total;
}

std::vector<TensorBlock> Parameter::blocks_in(Range values) const {
  std::vector<TensorBlock> pieces;
  const int64_t width = cols();
  int64_t start = 0;
  for (const TensorBlock& block : blocks) {
    const int64_t size = block.rows.size() * width;
    Range left = values.shifted(-start).intersect({0, size});
    while (!left.empty()) {
      const int64_t row = block.rows.begin + left.begin / width;
      const int64_t col = left.begin % width;
      const int64_t taken_cols = std::min(width - col, left.size());
      const int64_t taken_rows = taken_cols == width ? left.size() / width : 1;
      pieces.push_back({block.tensor, Range{row, row + taken_rows},
                        Range{col, col + taken_cols}.shifted(block.cols.begin)});
      left.begin += taken_rows * taken_cols;
    }
    start += size;
  }
  return pieces;
}

ParameterTable::ParameterTable(const ModelConfig& config, const Grid& grid)
    : config_(config),
      tensors_(tensors_of(config)),
      grid_(grid),
      tile_values_(tile_values_of(config)) {}

TensorRows ParameterTable::share_of(TensorId tensor, Axis axis) const {
  return {tensor, grid_.share(axis, tensors_[tensor].shape.rows)};
}

TensorShape ParameterTable::largest_block(const MatrixLayout& layout) const {
  const auto parts_on = [&](Axis axis) { return layout.splits(axis) ? grid_.size(axis) : 1; };
  const TensorSpec& first = tensors_[layout.parts.front().tensor];
  int64_t rows = 0;
  for (const TensorRows& part : layout.parts) rows += tensors_[part.tensor].shape.rows;
  return {ceil_div(rows / std::max<int64_t>(first.experts, 1), parts_on(layout.row_axis)),
          ceil_div(first.shape.cols, parts_on(layout.col_axis))};
}

int64_t ParameterTable::tile_count(const MatrixLayout& layout) const {
  const TensorShape block = largest_block(layout);
  return ceil_div(block.rows,
                  std::clamp(tile_values_ / block.cols, kFewestTileRows, kMostTileRows));
}

std::vector<Tile> ParameterTable::add_matrix(const MatrixLayout& layout) {
  const int64_t count = tile_count(layout);
  std::vector<Tile> tiles;
  for (int64_t index = 0; index < count; ++index) {
    const Range rows = tile_rows(stacked_rows(layout.parts), count, index);
    Parameter tile{.blocks = stacked_blocks(layout.parts, rows, layout.cols)};
    if (layout.whole_on) tile.replicated_on = {*layout.whole_on};
    tiles.push_back({add(std::move(tile)), rows});
  }
  return tiles;
}

Range ParameterTable::own_experts(TensorId stack) const {
  const int64_t experts = tensors_[stack].experts;
  if (!keeps_experts_in_place()) return {0, experts};
  // Equal shares give all ranks the same list of parameters.
  TIERCEL_ASSERT(experts % grid_.size(Axis::z) == 0);
  return grid_.share(Axis::z, experts);
}

std::vector<Range> ParameterTable::runs_of_experts(Range experts, int64_t values_of_one) const {
  const int64_t count =
      ceil_div(experts.size(), std::max<int64_t>(tile_values_ / values_of_one, 1));
  std::vector<Range> runs;
  for (int64_t run = 0; run < count; ++run) {
    runs.push_back(even_part(experts.size(), count, run).shifted(experts.begin));
  }
  return runs;
}

std::vector<ExpertTile> ParameterTable::add_experts(const MatrixLayout& layout) {
  const Range experts = own_experts(layout.parts.front().tensor);
  const TensorShape block = largest_block(layout);
  const int64_t most_rows = std::max(tile_values_ / block.cols, kFewestTileRows);
  const int64_t cuts = ceil_div(block.rows, most_rows);
  std::vector<ExpertTile> tiles;
  for (const Range own : runs_of_experts(experts, block.rows * block.cols)) {
    const std::vector<TensorRows> parts = for_experts(layout.parts, own);
    for (int64_t cut = 0; cut < cuts; ++cut) {
      const Range rows = tile_rows(stacked_rows(layout.parts), cuts, cut);
      const Range stacked = cuts > 1 ? rows : rows.scaled(own.size());
      tiles.push_back({add({.blocks = stacked_blocks(parts, stacked, layout.cols),
                            .in_place = layout.in_place}),
                       own, rows});
    }
  }
  return tiles;
}

std::vector<TensorRows> ParameterTable::for_experts(const std::vector<TensorRows>& parts,
                                                    Range experts) const {
  const TensorSpec& first = tensors_[parts.front().tensor];
  const int64_t rows_of_one = first.shape.rows / first.experts;
  std::vector<TensorRows> all;
  for (int64_t expert = experts.begin; expert < experts.end; ++expert) {
    for (const TensorRows& part : parts) {
      all.push_back({part.tensor, part.rows.shifted(expert * rows_of_one)});
    }
  }
  return all;
}

ParameterId ParameterTable::add_vector(const std::vector<TensorRows>& parts,
                                       std::vector<Axis> replicated_on,
                                       std::optional<Axis> partial_on) {
  return add({.blocks = stacked_blocks(parts, {0, stacked_rows(parts)}, {0, 1}),
              .is_vector = true,
              .replicated_on = std::move(replicated_on),
              .partial_on = partial_on});
}

std::optional<ParameterId> ParameterTable::add_biases(const MatrixLayout& layout) {
  std::vector<TensorRows> biases;
  for (TensorRows part : layout.parts) {
    part.tensor.bias = true;
    if (tensors_.contains(part.tensor)) biases.push_back(part);
  }
  if (biases.empty()) return {};
  TIERCEL_ASSERT(biases.size() == layout.parts.size());
  std::vector<Axis> replicated_on{layout.col_axis};
  if (!layout.splits(layout.row_axis)) replicated_on.push_back(layout.row_axis);
  const ParameterId vector = add_vector(biases, std::move(replicated_on));
  parameters_.back().in_place = layout.in_place;
  return vector;
}

ParameterId ParameterTable::add_filters(const std::vector<TensorRows>& parts) {
  const Range cols{0, tensors_[parts.front().tensor].shape.cols};
  return add({.blocks = stacked_blocks(parts, {0, stacked_rows(parts)}, cols),
              .replicated_on = {Axis::y}});
}

ParameterId ParameterTable::add_factor(std::vector<TensorBlock> blocks, const MatrixLayout& matrix,
                                       Factor factor) {
  const Axis own = factor == Factor::a ? matrix.col_axis : matrix.row_axis;
  const Axis other = factor == Factor::a ? matrix.row_axis : matrix.col_axis;
  std::vector<Axis> replicated_on{other};
  if (!matrix.splits(own)) replicated_on.push_back(own);
  return add({.blocks = std::move(blocks),
              .replicated_on = std::move(replicated_on),
              .partial_on = matrix.split_axis(other),
              .in_place = matrix.in_place});
}

ParameterId ParameterTable::add_shared(std::vector<TensorBlock> blocks, Axis shared_on) {
  return add({.blocks = std::move(blocks), .replicated_on = {shared_on}, .partial_on = shared_on});
}

ParameterId ParameterTable::add(Parameter parameter) {
  TIERCEL_ASSERT(!parameter.blocks.empty() && parameter.size() > 0);
  parameter.frozen = config_.frozen && parameter.blocks.front().tensor.factor == Factor::none;
  parameters_.push_back(std::move(parameter));
  return static_cast<ParameterId>(parameters_.size() - 1);
}

}  // namespace tiercel
