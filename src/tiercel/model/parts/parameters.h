#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "tiercel/comm/grid.h"
#include "tiercel/model/tensors.h"

namespace tiercel {

using ParameterId = int32_t;

/// The unit in which a rank's weights are stored, gathered and updated: a tile of a matrix's
/// rows, or a whole vector. Every rank has the same list of them, though not the same sizes.
struct Parameter {
  std::vector<TensorBlock> blocks;  ///< Stacked one under the other, all of one width.
  bool is_vector = false;           ///< Vectors stay in fp32 and do not decay.
  bool frozen = false;              ///< It has neither a gradient nor optimizer state.
  /// The axes among X and Y whose ranks hold this same block.
  std::vector<Axis> replicated_on;
  /// A replicated axis whose ranks each compute just a part of the gradient.
  std::optional<Axis> partial_on;
  bool in_place = false;  ///< Each rank of Z has another block, which it never shares with those.

  int64_t rows() const;
  int64_t cols() const { return blocks.front().cols.size(); }
  int64_t size() const { return rows() * cols(); }
  /// As blocks see it, where a vector is one row.
  TensorShape view_shape() const {
    return is_vector ? TensorShape{1, size()} : TensorShape{rows(), cols()};
  }

  /// The rectangles of the model's tensors that make up a run of its row-major values, in order.
  std::vector<TensorBlock> blocks_in(Range values) const;
};

/// Some rows of one of the model's tensors.
struct TensorRows {
  TensorId tensor;
  Range rows;
};

/// A rank's block of one or more stacked matrices.
struct MatrixLayout {
  std::vector<TensorRows> parts;
  Axis row_axis = Axis::x;
  Range cols;
  Axis col_axis = Axis::y;
  /// One of those two whose ranks all have the same rows or columns, and so hold the same block.
  std::optional<Axis> whole_on;
  bool in_place = false;  ///< As in Parameter.

  bool splits(Axis axis) const { return whole_on != axis; }
  std::optional<Axis> split_axis(Axis axis) const {
    return splits(axis) ? std::optional(axis) : std::nullopt;
  }
};

struct Tile {
  ParameterId parameter = 0;
  Range rows;  ///< Within the rank's stacked block.
};

/// The blocks of several experts, or some rows of one that is too large for a tile.
struct ExpertTile {
  ParameterId parameter = 0;
  Range experts;
  Range rows;  ///< Within one expert's stacked block.
};

/// The most values in a tile: what the configuration says, or else what suits the model.
int64_t tile_values_of(const ModelConfig& config);
/// The fewest that suit its experts. Huge stacks in small tiles take too many operations to plan.
int64_t tile_values_for_experts(const ModelConfig& config);

inline bool keeps_experts_in_place(const ModelConfig& config, const Grid& grid) {
  return config.experts_in_place && grid.size(Axis::z) > 1;
}

/// Collects the parameters of a rank as its blocks are built.
class ParameterTable {
 public:
  /// `config` must outlive it.
  ParameterTable(const ModelConfig& config, const Grid& grid);

  const ModelConfig& config() const { return config_; }
  const Grid& grid() const { return grid_; }
  const TensorIndex& tensors() const { return tensors_; }
  const std::vector<Parameter>& all() const { return parameters_; }
  ParameterId next_id() const { return static_cast<ParameterId>(parameters_.size()); }

  /// The rank's even share of a tensor's rows.
  TensorRows share_of(TensorId tensor, Axis axis) const;

  /// The rank's share of the hidden axis.
  Range hidden() const { return grid_.share(Axis::y, config_.hidden); }

  /// Of the first rank, which has the largest, so that ranks with uneven shares agree on tiles.
  TensorShape largest_block(const MatrixLayout& layout) const;
  bool keeps_experts_in_place() const { return tiercel::keeps_experts_in_place(config_, grid_); }
  /// The experts of a stack that this rank computes.
  Range own_experts(TensorId stack) const;
  /// Cuts `experts` into even runs that fit a tile, or else into single ones.
  std::vector<Range> runs_of_experts(Range experts, int64_t values_of_one) const;

  /// Cuts a block into tiles, in a way that depends on the model and the grid alone.
  std::vector<Tile> add_matrix(const MatrixLayout& layout);
  /// The same for stacks of experts. The `layout` is that of the first expert.
  std::vector<ExpertTile> add_experts(const MatrixLayout& layout);
  /// `parts`, which are rows of the first expert, for each of some experts in turn.
  std::vector<TensorRows> for_experts(const std::vector<TensorRows>& parts, Range experts) const;
  ParameterId add_vector(const std::vector<TensorRows>& parts, std::vector<Axis> replicated_on,
                         std::optional<Axis> partial_on = std::nullopt);
  /// The biases of these stacked matrices, which all have one, or else nothing.
  std::optional<ParameterId> add_biases(const MatrixLayout& layout);
  /// Whole rows of small matrices, stacked, which are split on X and the same all along Y.
  ParameterId add_filters(const std::vector<TensorRows>& parts);
  /// A rank's block of the A or the B of an adapter on `matrix`, in one piece.
  ParameterId add_factor(std::vector<TensorBlock> blocks, const MatrixLayout& matrix,
                         Factor factor);
  /// One of which the ranks along `shared_on` each find a part of the gradient.
  ParameterId add_shared(std::vector<TensorBlock> blocks, Axis shared_on);

 private:
  int64_t tile_count(const MatrixLayout& layout) const;
  ParameterId add(Parameter parameter);

  const ModelConfig& config_;
  TensorIndex tensors_;
  Grid grid_;
  int64_t tile_values_;
  std::vector<Parameter> parameters_;
};

}  // namespace tiercel
