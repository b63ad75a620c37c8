#include "tiercel/plan/search/planner.h"

#include <gtest/gtest.h>

#include "support/small_job.h"
#include "tiercel/core/units.h"
#include "tiercel/plan/search/batching_choice.h"

namespace tiercel {
namespace {

ModelConfig smollm2_360m() {
  LlamaParts parts = testing::llama_parts(32, 960);
  parts.mlp.width = 2560;
  parts.attention.kv_heads = 5;
  parts.model.vocabulary = 49152;
  parts.model.tied_embeddings = true;
  return parts.finish();
}

/// Plans for the 360M shape, which allocates none of it.
class Planning : public ::testing::Test {
 protected:
  Plan plan(int64_t rows, int64_t row_length, Arenas arenas, Pins pins = {},
            MomentFormat moments = MomentFormat::fp32) {
    const ShardedState state(decoder_.parameters(), {}, DType::bf16, {.moments = moments}, 0);
    const Planner planner({decoder_, state, DType::bf16, rows, row_length, arenas.device_bytes > 0},
                          pins, ports_, *job_);
    if (arenas.host_bytes == 0) arenas.host_bytes = planner.smallest_host_bytes(0);
    Batching batching = planner.batching_by_size(arenas);
    if (rows > kUsualGroupRows)
      batching = resident_batching(planner, batching, arenas)
                     .value_or(fastest_batching(planner, batching, arenas, machine_));
    std::optional<Effort> effort;
    if (planner.spills(batching, arenas)) effort = {.descending = 60'000};
    Plan result = planner.plan(batching, arenas, machine_, effort);
    EXPECT_LE(result.schedules.arenas.host_bytes, arenas.host_bytes);
    EXPECT_LE(result.schedules.arenas.device_bytes, arenas.device_bytes);
    return result;
  }

  double bytes_per_parameter(const Plan& plan) const {
    const StepSchedules& step = plan.schedules.step;
    return static_cast<double>(step.traffic_bytes(Queue::read) + step.traffic_bytes(Queue::write)) /
           static_cast<double>(parameter_count(config_));
  }

  ModelConfig config_ = smollm2_360m();
  Decoder decoder_{config_, {}};
  Machine machine_{.host = {3e11, 2e10}, .device = {3e14, 2e12}, .copied_bytes_per_second = 2e10};
  RunPorts ports_;
  std::unique_ptr<Communicator> job_ = make_single_process();
};

TEST_F(Planning, AmpleMemoryMeansNoTrafficAndNoRecomputation) {
  const Plan result = plan(2, 512, {20 * kGiB});
  EXPECT_EQ(bytes_per_parameter(result), 0);
  EXPECT_EQ(result.recipe.recomputed_layers, 0);
  EXPECT_LT(result.schedules.arenas.host_bytes, 7 * kGiB);
}

TEST_F(Planning, WithWeightsAndGradientsInMemoryOnlyTheOptimizerMoves) {
  EXPECT_LE(bytes_per_parameter(plan(1, 256, {1800 * kMiB})), 20);
  // Eight bytes, the blocks' scales, and the last page of each chunk.
  EXPECT_LE(bytes_per_parameter(plan(1, 256, {1800 * kMiB}, {}, MomentFormat::int8)), 8.15);
}

TEST_F(Planning, MoreMicroBatchesFetchNoMoreWeights) {
  const auto weights_read = [&](int64_t rows) {
    const Plan result = plan(rows, 64, {160 * kMiB}, {.micro_batch_rows = 1});
    const Schedule& step = result.schedules.step.first();
    int64_t bytes = 0;
    for (const Entry& entry : step.queue(Queue::read)) {
      if (step.program->chunks()[entry.chunk].kind == ChunkKind::weights) bytes += entry.bytes;
    }
    return static_cast<double>(bytes) / static_cast<double>(2 * parameter_count(config_));
  };
  // Once for each pass, and the tied embedding once more.
  EXPECT_LT(weights_read(1), 2.14);
  EXPECT_LT(weights_read(6), 2.14);
}

TEST_F(Planning, TheSmallestArenaIsASmallPartOfTheModel) {
  EXPECT_LT(plan(1, 256, {}).schedules.arenas.host_bytes, 80 * kMiB);
}

TEST_F(Planning, ManyShortRowsShareMicroBatches) {
  const ShardedState state(decoder_.parameters(), {}, DType::bf16, {}, 0);
  const Planner planner({decoder_, state, DType::bf16, 512, 16}, {}, ports_, *job_);
  EXPECT_LE(planner.bookkeeping_bytes(), 32 * kMiB);
}

TEST_F(Planning, ThousandsOfRowsNeedTheBudgetOfEight) {
  const ShardedState state(decoder_.parameters(), {}, DType::bf16, {}, 0);
  const Planner few({decoder_, state, DType::bf16, 8, 32}, {}, ports_, *job_);
  const Planner many({decoder_, state, DType::bf16, 8192, 32}, {}, ports_, *job_);
  EXPECT_EQ(many.bookkeeping_bytes(), few.bookkeeping_bytes());
  EXPECT_LE(many.smallest_host_bytes(0), few.smallest_host_bytes(0));
}

TEST_F(Planning, MemoryStorageAndTheScheduleDoNotGrowWithTheBatch) {
  const auto sizes = [&](int64_t rows) {
    const RunSchedules schedules = plan(rows, 512, {600 * kMiB}).schedules;
    return std::tuple(schedules.arenas.host_bytes, schedules.host.total_storage_bytes(),
                      schedules.step.program().operations().size());
  };
  EXPECT_EQ(sizes(1024), sizes(16384));
}

TEST_F(Planning, SlowerStorageMakesGroupsLarger) {
  const auto rows_in_a_group = [&](double rate) {
    machine_.storage.rates = {rate, rate, rate};
    const Recipe recipe = plan(1024, 512, {1500 * kMiB}).recipe;
    return recipe.group * recipe.micro_batch_rows;
  };
  const int64_t with_fast = rows_in_a_group(1e11);
  EXPECT_LE(with_fast, 4);
  EXPECT_GE(rows_in_a_group(3e7), 4 * with_fast);
}

TEST_F(Planning, OnlyTheFirstGroupMovesTheOptimizersState) {
  const Plan result = plan(8, 64, {160 * kMiB}, {.micro_batch_rows = 1, .group = 2});
  const StepSchedules& step = result.schedules.step;
  const auto bytes_a_parameter = [&](int64_t group, Queue queue, ChunkKind kind) {
    int64_t bytes = 0;
    for (const Entry& entry : step.of_group(group).queue(queue)) {
      if (step.program().chunks()[entry.chunk].kind == kind) bytes += entry.bytes;
    }
    return static_cast<double>(bytes) / static_cast<double>(parameter_count(config_));
  };
  for (int64_t group = 0; group < 4; ++group) {
    EXPECT_EQ(bytes_a_parameter(group, Queue::read, ChunkKind::optimizer) > 0, group == 0);
    EXPECT_EQ(bytes_a_parameter(group, Queue::write, ChunkKind::optimizer) > 0, group == 0);
    EXPECT_EQ(bytes_a_parameter(group, Queue::write, ChunkKind::weights) > 0, group == 0);
    // Once each way in fp32, and the tied embedding once more.
    EXPECT_LT(bytes_a_parameter(group, Queue::read, ChunkKind::gradients), 4 * 1.14);
    EXPECT_LT(bytes_a_parameter(group, Queue::write, ChunkKind::gradients), 4 * 1.14);
  }
}

TEST_F(Planning, ARecomputedLayerKeepsOneInput) {
  const ShardedState state(decoder_.parameters(), {}, DType::bf16, {}, 0);
  const auto held = [&](int64_t rows) {
    const Recipe recipe{.micro_batch_rows = rows, .recomputed_layers = 32, .keep_logits = false};
    return held_bytes(
        make_step_program({decoder_, state, DType::bf16, rows, 1024}, recipe, ports_.step));
  };
  const int64_t input_bytes = 16 * 1024 * config_.hidden * 4;
  // The head keeps its input and that input's norm.
  EXPECT_EQ((held(32) - held(16)) / input_bytes, 32 + 1);
}

TEST_F(Planning, SlowStorageMakesItRecompute) {
  machine_.storage.rates = {5e7, 5e7, 5e7};
  EXPECT_GT(plan(1, 2048, {600 * kMiB}).recipe.recomputed_layers, 16);
}

TEST_F(Planning, StorageThatIsNotThereMakesItRecompute) {
  machine_.storage.rates = {1e11, 1e11, 1e11};
  const Plan roomy = plan(2, 2048, {600 * kMiB});
  EXPECT_EQ(roomy.recipe.recomputed_layers, 0);
  machine_.storage.capacity_bytes = roomy.schedules.host.total_storage_bytes() - kGiB;
  EXPECT_LE(plan(2, 2048, {600 * kMiB}).schedules.host.total_storage_bytes(),
            machine_.storage.capacity_bytes);
}

TEST_F(Planning, TheMemoryCurveReachesButNeverPassesTheArena) {
  const Plan result = plan(1, 256, {900 * kMiB});
  int64_t peak = 0;
  for (const auto& [operation, bytes] : result.schedules.host_curve) {
    peak = std::max(peak, bytes[0] + bytes[1] + bytes[2] + bytes[3]);
  }
  EXPECT_LE(peak, result.schedules.arenas.host_bytes);
  EXPECT_GT(peak, result.schedules.arenas.host_bytes / 10 * 9);
}

TEST_F(Planning, TheHostUpdatesWhatASlowLinkShouldNotCarry) {
  machine_.copied_bytes_per_second = 2e9;
  machine_.host.memory_bytes_per_second = 1e11;
  EXPECT_EQ(plan(1, 512, {20 * kGiB, kGiB}).recipe.host_updates_in_four, 4);
  EXPECT_EQ(plan(1, 512, {20 * kGiB, 20 * kGiB}).recipe.host_updates_in_four, 0);
}

}  // namespace
}  // namespace tiercel
