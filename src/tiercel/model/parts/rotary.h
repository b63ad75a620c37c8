#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "tiercel/model/parts/pass.h"

namespace tiercel {

/// The distinct sets of rotary frequencies among a model's blocks.
class RotaryTables {
 public:
  /// Returns the index of their table. There is none for no frequencies.
  std::optional<size_t> add(const std::vector<float>& frequencies);

  /// Each table's cosines and sines for the positions of a row, as Rotation takes them. Given
  /// `position_of`, which is called when the program runs, the rows are for those positions.
  std::vector<Value> write(
      Program& program, int64_t rows,
      const std::function<int64_t(int64_t row)>& position_of = std::identity()) const;

 private:
  std::vector<std::vector<float>> frequencies_;
};

/// Turns the heads of `x` in place by their positions, or back. Does nothing without a table.
void rotate(const Pass& pass, const MicroBatch& batch, std::optional<size_t> table, Value x,
            bool inverse);

}  // namespace tiercel
