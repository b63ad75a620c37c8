#include <gtest/gtest.h>

#include <vector>

#include "tiercel/backend/cuda/kernels/teams.cuh"
#include "tiercel/core/error.h"

// The emulator must notice the mistakes that it is there to find.

namespace tiercel::cuda {
namespace {

constexpr Task kTask{"a test", nullptr};
constexpr int kThreads = 64;

void do_nothing() {}

/// Passes each thread's number to a thread of the other warp, twice.
void swap_warps(int skipped_barrier, int* wrong) {
  int* slots = static_cast<int*>(shared_memory());
  for (int round = 0; round < 2; ++round) {
    slots[threadIdx.x] = round;
    if (skipped_barrier != 1) __syncthreads();
    *wrong += slots[threadIdx.x ^ kWarpLanes] != round;
    if (skipped_barrier != 2) __syncthreads();
  }
}

TEST(Emulator, ShowsAMissingBarrier) {
  for (int skipped = 0; skipped < 3; ++skipped) {
    int wrong = 0;
    launch(kTask, {4, kThreads, kThreads * sizeof(int)}, swap_warps, skipped, &wrong);
    EXPECT_EQ(wrong > 0, skipped > 0) << skipped;
  }
}

void read_too_early(float* seen) {
  const Pack<float, 4> source{{1, 2, 3, 4}};
  auto* shared = static_cast<float*>(shared_memory());
  seen[0] = shared[0];
  start_copy(shared, &source);
  seen[1] = shared[0];
  finish_copies();
  seen[2] = shared[0];
}

TEST(Emulator, PoisonsSharedMemoryUntilItIsWritten) {
  std::vector<float> seen(3);
  launch(kTask, {2, 1, 16}, read_too_early, seen.data());
  EXPECT_TRUE(std::isnan(seen[0]) && std::isnan(seen[1]));
  EXPECT_EQ(seen[2], 1);
}

void read_batches(float* seen) {
  const Pack<float, 4> source{{1, 2, 3, 4}};
  auto* shared = static_cast<float*>(shared_memory());
  for (int first : {0, 4}) {
    start_short_copy(shared + first, &source, sizeof(float));
    close_batch();
  }
  finish_batches_but<1>();
  std::copy_n(shared, 5, seen);
  finish_copies();
}

TEST(Emulator, FinishesOnlyTheBatchesThatAreWaitedFor) {
  std::vector<float> seen(5);
  launch(kTask, {1, 1, 32}, read_batches, seen.data());
  EXPECT_TRUE(std::isnan(seen.back()));
  seen.pop_back();
  EXPECT_EQ(seen, (std::vector<float>{1, 0, 0, 0}));
}

TEST(Emulator, RefusesWhatAGpuWould) {
  const Geometry refused[] = {{0, 1}, {{1, 65536}, 1}, {1, {32, 33}}, {1, 1, kMostSharedBytes + 1}};
  for (const Geometry& geometry : refused) {
    EXPECT_THROW(launch(kTask, geometry, do_nothing), RunError);
  }
  EXPECT_NO_THROW(launch(kTask, {1, 1024, kMostSharedBytes}, do_nothing));
}

void run_block(void (*kernel)()) { launch(kTask, {1, kThreads, 64}, kernel); }

TEST(EmulatorDeathTest, StopsOnDivergenceAndOnBadAddresses) {
  EXPECT_DEATH(run_block([] { threadIdx.x < 32 ? __syncthreads() : void(); }), "miss a barrier");
  EXPECT_DEATH(run_block([] { threadIdx.x > 0 ? __shfl_sync(kAllLanes, 0, 0) : 0; }),
               "different things");
  EXPECT_DEATH(run_block([] { static_cast<int*>(shared_memory())[threadIdx.x] = 0; }),
               "heap-buffer-overflow|insufficient space");
  EXPECT_DEATH(run_block([] {
                 auto* misaligned = static_cast<float*>(shared_memory()) + 1;
                 *reinterpret_cast<Floats*>(misaligned) = {};
               }),
               "misaligned");
}

}  // namespace
}  // namespace tiercel::cuda
