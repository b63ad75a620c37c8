#pragma once

#include "tiercel/program/program.h"

namespace tiercel {

/// A row for each choice of a micro-batch's tokens, with those of one expert together.
struct RoutedRows {
  Value places;  ///< As in ChoiceOrder, like the next.
  Value offsets;
  const Selection* selection = nullptr;  ///< If set, only the experts that have rows are fetched.

  static RoutedRows of(Program& program, Value choices, int64_t experts);
  /// Sets `selection`. That pays for a few tokens, though no expert can then be prefetched.
  void select_experts(Program& program);

  /// A copy of each token's row for each of its choices.
  Value spread(Program& program, Value tokens) const;
  /// For each token, the sum of its rows and of the optional `addend`.
  Value collect(Program& program, Value rows, DType dtype, Value addend = {}) const;

  /// An f32 value for each choice of each token, as a column with one for each row.
  Value by_row(Program& program, Value by_choice) const;
  /// The reverse of that.
  Value by_choice(Program& program, Value by_row) const;
};

/// Multiplies each row of `x` by its value in the column `weights`.
void weigh_rows(Program& program, Value weights, Value x);
/// An f32 column with the dot product of each pair of rows.
Value row_products(Program& program, Value a, Value b);

}  // namespace tiercel
