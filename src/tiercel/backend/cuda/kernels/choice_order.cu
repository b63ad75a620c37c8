#include "tiercel/backend/cuda/kernels/kernel_backend.h"
#include "tiercel/backend/cuda/kernels/teams.cuh"
#include "tiercel/backend/cuda/kernels/workspace.h"

// A stable counting sort. The choices are cut into runs, each for a block of one warp. A choice's
// place is its expert's offset, plus that expert's choices in earlier runs, plus those before it
// in its own run. Three launches find these terms, from the last to the first.

namespace tiercel::cuda {
namespace {

struct ChoiceRuns {
  ChoiceOrder order;
  int experts;
  int runs;
  int32_t* counts;  ///< For each expert, a value for each run and then their total.

  __device__ __forceinline__ int32_t* counts_of(int expert) const {
    return counts + expert * (runs + 1);
  }

  __device__ __forceinline__ Range own_run() const {
    return even_part(order.choices.rows * order.choices.cols, runs, blockIdx.x);
  }

  /// It is -1 for a choice that gets no row.
  __device__ __forceinline__ int expert_at(int64_t index) const {
    const int32_t choice = *address_in<int32_t>(order.choices, 0, index);
    if (!is_present(order.ids)) return max(0, min(choice, experts - 1));
    const int64_t expert = choice - order.first_expert;
    const auto token = static_cast<uint32_t>(index) / static_cast<uint32_t>(order.choices.cols);
    const bool is_used = *address_in<int32_t>(order.ids, 0, token) >= 0;
    return is_used && expert >= 0 && expert < experts ? static_cast<int>(expert) : -1;
  }

  __device__ __forceinline__ int32_t& place_at(int64_t index) const {
    return *address_in<int32_t>(order.places, 0, index);
  }
};

/// Calls `write(index, the sum of the values before it)` for each index below `count`, and returns
/// the sum of all. The whole warp calls it.
template <typename Read, typename Write>
__device__ __forceinline__ int32_t scan_in_warp(int count, const Read& read, const Write& write) {
  int32_t total = 0;
  for (int first = 0; first < count; first += kWarpLanes) {
    const int index = first + static_cast<int>(threadIdx.x);
    const int32_t own = index < count ? read(index) : 0;
    const int32_t end = total + sum_through_lane(own);
    if (index < count) write(index, end - own);
    total = __shfl_sync(kAllLanes, end, kWarpLanes - 1);
  }
  return total;
}

__global__ void __launch_bounds__(kWarpLanes) count_choices_kernel(ChoiceRuns sort) {
  auto* seen = static_cast<int32_t*>(shared_memory());
  for (int expert = threadIdx.x; expert < sort.experts; expert += kWarpLanes) seen[expert] = 0;
  __syncwarp();
  const Range run = sort.own_run();
  for (int64_t first = run.begin; first < run.end; first += kWarpLanes) {
    const int64_t index = first + threadIdx.x;
    const int expert = index < run.end ? sort.expert_at(index) : -1;
    const unsigned alike = __match_any_sync(kAllLanes, expert);
    const int earlier = __popc(alike & ((1U << threadIdx.x) - 1));
    if (expert >= 0) sort.place_at(index) = seen[expert] + earlier;
    __syncwarp();
    if (expert >= 0 && earlier == 0) seen[expert] += __popc(alike);
    __syncwarp();
  }
  for (int expert = threadIdx.x; expert < sort.experts; expert += kWarpLanes) {
    sort.counts_of(expert)[blockIdx.x] = seen[expert];
  }
}

/// Here a block has an expert. It replaces the count of each run by that of the runs before it.
__global__ void __launch_bounds__(kWarpLanes) scan_runs_kernel(ChoiceRuns sort) {
  int32_t* counts = sort.counts_of(static_cast<int>(blockIdx.x));
  const int32_t total = scan_in_warp(
      sort.runs, [&](int run) { return counts[run]; },
      [&](int run, int32_t before) { counts[run] = before; });
  if (threadIdx.x == 0) counts[sort.runs] = total;
}

__global__ void __launch_bounds__(kWarpLanes) place_choices_kernel(ChoiceRuns sort) {
  auto* starts = static_cast<int32_t*>(shared_memory());
  int32_t* offsets = address_in<int32_t>(sort.order.offsets, 0);
  const int32_t total = scan_in_warp(
      sort.experts, [&](int expert) { return sort.counts_of(expert)[sort.runs]; },
      [&](int expert, int32_t offset) {
        starts[expert] = offset + sort.counts_of(expert)[blockIdx.x];
        if (blockIdx.x == 0) offsets[expert] = offset;
      });
  if (blockIdx.x == 0 && threadIdx.x == 0) offsets[sort.experts] = total;
  __syncwarp();
  const Range run = sort.own_run();
  for (int64_t index = run.begin + threadIdx.x; index < run.end; index += kWarpLanes) {
    const int expert = sort.expert_at(index);
    sort.place_at(index) = expert >= 0 ? sort.place_at(index) + starts[expert] : -1;
  }
}

}  // namespace

void KernelBackend::order_choices(const ChoiceOrder& operands) {
  constexpr int64_t kChoicesWorthARun = 256;
  constexpr int64_t kMostRuns = kWorkspaceBytes / sizeof(int32_t) / kMostExperts - 1;
  const Task task{"order_choices", stream_};
  const auto experts = static_cast<int>(operands.offsets.cols - 1);
  if (experts > kMostExperts) fail_kernel(task.name, "there are too many experts");
  const unsigned runs = blocks_for(operands.choices.size(), kChoicesWorthARun, kMostRuns);
  const ChoiceRuns sort{operands, experts, static_cast<int>(runs),
                        reinterpret_cast<int32_t*>(workspace(kWorkspaceBytes))};
  const Geometry by_runs{runs, kWarpLanes, experts * static_cast<int>(sizeof(int32_t))};
  launch(task, by_runs, count_choices_kernel, sort);
  launch(task, {static_cast<unsigned>(experts), kWarpLanes}, scan_runs_kernel, sort);
  launch(task, by_runs, place_choices_kernel, sort);
}

}  // namespace tiercel::cuda
