#pragma once

#include "tiercel/program/program.h"

namespace tiercel {

/// Routers are uneven, and where experts stay in place the busiest rank sets the pace. Plans take
/// it to get so many times its even share of the rows.
inline constexpr double kBusiestRankLoad = 1.5;

/// A row for each choice of a micro-batch's tokens, with those of one expert together.
///
/// Where experts stay in place, the ranks of Z *pool* their tokens, and each has rows for the
/// choices of its own experts. There is room for all choices, since no token may be dropped and the
/// host does not know the routing. Only the first `row_count` rows are computed.
struct RoutedRows {
  Value places;  ///< As in ChoiceOrder, like the next.
  Value offsets;
  Value own_choices;                     ///< Only if tokens are pooled.
  const Selection* selection = nullptr;  ///< If set, only the experts that have rows are fetched.

  static RoutedRows of(Program& program, Value choices, int64_t experts);
  /// `ids` are those of a MicroBatch.
  static RoutedRows pooled(Program& program, Value choices, Value ids, Range own_experts);
  /// Sets `selection`. That pays for a few tokens, though no expert can then be prefetched.
  void select_experts(Program& program);

  bool is_pooled() const { return static_cast<bool>(own_choices); }
  /// As in Activation.
  Value row_count() const;

  /// From this rank's tokens to all that have rows here.
  Value pool(Program& program, Value own_tokens) const;
  /// A copy of each of those for each of its choices.
  Value spread(Program& program, Value tokens) const;
  /// For each of this rank's tokens, the sum of its rows on all ranks of Z. Unless they are pooled,
  /// there may be an `addend`.
  Value collect(Program& program, Value rows, DType dtype, Value addend = {}) const;

  /// An f32 value for each choice of this rank's tokens, as a column with one for each row.
  Value by_row(Program& program, Value by_choice) const;
  /// The reverse of that.
  Value by_choice(Program& program, Value by_row) const;

 private:
  Value room_for_rows(Program& program, DType dtype, int64_t cols) const;
  /// The reverse of `pool`, which sums over the ranks.
  Value return_to_owners(Program& program, Value tokens) const;
};

/// Multiplies each row of `x` by its value in the column `weights`.
void weigh_rows(Program& program, Value weights, Value x, Value row_count = {});
/// An f32 column with the dot product of each pair of rows.
Value row_products(Program& program, Value a, Value b, Value row_count = {});

}  // namespace tiercel
