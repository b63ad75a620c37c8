#pragma once

#include "tiercel/comm/grid.h"

namespace tiercel {

/// A rank's part of the attention heads, in columns of the whole projections.
///
/// Query heads are split whole on X. The key and value projections are split evenly by columns, so
/// that every weight has one holder however few key heads there are.
struct HeadLayout {
  Range queries;
  Range projected_keys;  ///< What this rank computes of the keys, and of the values.
  Range used_keys;       ///< What its queries attend to.
  int64_t key_width = 0;
  int64_t group_size = 0;
  int64_t group_offset = 0;
  /// Whether some rank uses keys that another computes.
  bool shares_keys = false;

  HeadLayout(int64_t all_heads, int64_t kv_heads, int64_t head_dim, const Grid& grid)
      : key_width(kv_heads * head_dim),
        group_size(all_heads / kv_heads),
        shares_keys(kv_heads % grid.size(Axis::x) != 0) {
    const Range heads = grid.share(Axis::x, all_heads);
    queries = heads.scaled(head_dim);
    projected_keys = grid.share(Axis::x, key_width);
    used_keys = Range{heads.begin / group_size, ceil_div(heads.end, group_size)}.scaled(head_dim);
    group_offset = heads.begin % group_size;
  }
};

}  // namespace tiercel
