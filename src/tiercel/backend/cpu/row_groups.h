#pragma once

#include <algorithm>
#include <cstdint>

#include "tiercel/core/tensor.h"

namespace tiercel::cpu {

/// Lies within the `rows`, whatever the offsets of a GroupedMatmul hold.
inline Range rows_of_group(Tensor offsets, int64_t group, int64_t rows) {
  const int32_t* ends = offsets.row<int32_t>(0) + group;
  return Range{std::min<int64_t>(ends[0], rows), ends[1]}.intersect({0, rows});
}

/// How many of its `rows` an operation computes, given its optional `row_count`.
inline int64_t counted_rows(Tensor row_count, int64_t rows) {
  return row_count ? std::clamp<int64_t>(*row_count.row<int32_t>(0), 0, rows) : rows;
}

}  // namespace tiercel::cpu
