#pragma once

#include "tiercel/model/parts/linear.h"

namespace tiercel {

/// Products in which each head has operands of its own, and meets only its own rows of a Linear's
/// matrix. They include the adapter. The Linear has no bias, and has its inputs whole.
struct HeadProducts {
  const Linear& linear;
  int64_t heads = 0;
  Range rows;  ///< Of each head's equal run of the outputs, those that take part.

  /// From each head's inputs to its `rows`, with the heads side by side. The result is f32.
  Value forward(const Pass& pass, Value x) const;
  /// The same with the transposed matrix: from each head's `rows` to so many `inputs`.
  Value transposed(const Pass& pass, Value y, int64_t inputs) const;
};

}  // namespace tiercel
