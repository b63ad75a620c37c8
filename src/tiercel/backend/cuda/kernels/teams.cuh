#pragma once

#include "tiercel/backend/cuda/kernels/launch.cuh"
#include "tiercel/backend/cuda/kernels/ptx.cuh"

// Reductions along a row. A team is the threads of a block that have the same y.

namespace tiercel::cuda {

inline constexpr int kTeamSharedBytes = kBlockThreads / kWarpLanes * sizeof(double);

struct Sum {
  template <typename Value>
  __device__ __forceinline__ Value operator()(Value first, Value second) const {
    return first + second;
  }
};

struct Largest {
  __device__ __forceinline__ float operator()(float first, float second) const {
    return fmaxf(first, second);
  }
};

/// Combines the values of each run of `lanes` lanes, a power of two. The whole warp calls it.
template <typename Value, typename Combine>
__device__ __forceinline__ Value over_lanes(int lanes, Value value, Combine combine) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

/// The sum of the values of this lane and of those before it. The whole warp calls it.
template <typename Value>
__device__ __forceinline__ Value sum_through_lane(Value value) {
  const auto own = static_cast<int>(threadIdx.x % kWarpLanes);
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const Value earlier = __shfl_sync(kAllLanes, value, max(own - distance, 0));
    if (own >= distance) value += earlier;
  }
  return value;
}

/// Gives each thread the combined values of its team. The whole block calls it.
template <typename Value, typename Combine>
__device__ __forceinline__ Value over_team(Value value, Combine combine) {
  const int threads = static_cast<int>(blockDim.x);
  if (threads <= kWarpLanes) return over_lanes(threads, value, combine);
  value = over_lanes(kWarpLanes, value, combine);
  const int warps = threads / kWarpLanes;
  Value* by_warp = static_cast<Value*>(shared_memory()) + threadIdx.y * warps;
  if (threadIdx.x % kWarpLanes == 0) by_warp[threadIdx.x / kWarpLanes] = value;
  __syncthreads();
  value = by_warp[0];
  for (int warp = 1; warp < warps; ++warp) value = combine(value, by_warp[warp]);
  __syncthreads();
  return value;
}

/// A team's row. Spare teams must still take part in reductions, so they get the last row again,
/// with no columns and no leader.
struct Team {
  int64_t row;
  int64_t cols;

  /// True for the one thread that writes what the team has found.
  __device__ __forceinline__ bool leads() const { return threadIdx.x == 0 && cols > 0; }

  /// Runs `body(Spot)` on this thread's packs, which are the same in each call.
  template <typename Body>
  __device__ __forceinline__ void for_packs(const Body& body) const {
    for (int64_t col = threadIdx.x * kPackValues; col < cols; col += blockDim.x * kPackValues) {
      body(spot_at(row, col, cols));
    }
  }
};

template <typename Body>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    teams_kernel(int64_t rows, int64_t cols, Body body) {
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t first = blockIdx.x * blockDim.y; first < rows; first += step) {
    const int64_t row = first + threadIdx.y;
    body(row < rows ? Team{row, cols} : Team{rows - 1, 0});
  }
}

/// Runs `body(Team)` on each row of a matrix.
template <typename Body>
void for_teams(Task task, int64_t rows, int64_t cols, const Body& body) {
  const dim3 block = block_for_rows_of(cols);
  launch(task, {blocks_for(rows, block.y), block, kTeamSharedBytes}, teams_kernel<Body>, rows, cols,
         body);
}

}  // namespace tiercel::cuda
