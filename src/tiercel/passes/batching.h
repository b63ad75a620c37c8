#pragma once

#include <algorithm>
#include <cstdint>

#include "tiercel/comm/grid.h"

namespace tiercel {

/// A group of at least this many micro-batches is the whole of any step.
inline constexpr int64_t kWholeStep = int64_t{1} << 32;

/// The limits by which a rank's rows are cut up. Both can change the rounding of a step.
struct Batching {
  int64_t micro_batch_rows = 1;
  /// The micro-batches that pass the layers together, and so share one fetch of the weights.
  int64_t group = kWholeStep;

  bool operator==(const Batching&) const = default;
};

/// A rank's rows of a step, in groups of one shape, since all of them run the same program. Empty
/// rows, which cost nothing, make up what the last ones lack.
struct GroupLayout {
  Range own_rows;      ///< In the whole batch.
  int64_t groups = 1;  ///< The same on every rank.
  int64_t rows = 0;    ///< Of a group, like the next.
  int64_t micro_batches = 1;

  /// With `alike`, all ranks get micro-batches of the same shapes, so that they can exchange them.
  GroupLayout(const Grid& grid, int64_t batch_rows, const Batching& batching, bool alike = false)
      : own_rows(grid.batch_share(batch_rows)) {
    const int64_t most_rows = Grid{grid.shape}.batch_share(batch_rows).size();
    groups = ceil_div(ceil_div(most_rows, batching.micro_batch_rows), batching.group);
    rows = std::max<int64_t>(1, ceil_div(alike ? most_rows : own_rows.size(), groups));
    micro_batches = ceil_div(rows, batching.micro_batch_rows);
  }

  /// A micro-batch of the first group, in the whole batch.
  Range micro_batch(int64_t index) const {
    return even_part(rows, micro_batches, index).shifted(own_rows.begin);
  }
};

}  // namespace tiercel
