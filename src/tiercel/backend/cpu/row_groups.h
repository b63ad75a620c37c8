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

}  // namespace tiercel::cpu
