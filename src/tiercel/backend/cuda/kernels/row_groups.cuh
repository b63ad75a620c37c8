#pragma once

#include <algorithm>

#include "tiercel/backend/cuda/kernels/packs.cuh"

namespace tiercel::cuda {

/// The rows of a group, which lie within `rows` whatever the offsets are. See GroupedMatmul.
__device__ __forceinline__ Range rows_of_group(const Tensor& offsets, int64_t group, int64_t rows) {
  const int32_t* edges = address_in<int32_t>(offsets, 0, group);
  const int64_t begin = std::min<int64_t>(max(edges[0], 0), rows);
  return {begin, std::max(begin, std::min<int64_t>(edges[1], rows))};
}

}  // namespace tiercel::cuda
