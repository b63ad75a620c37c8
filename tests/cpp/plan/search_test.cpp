#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <set>

#include "support/small_job.h"
#include "tiercel/core/units.h"
#include "tiercel/machine/cluster.h"
#include "tiercel/plan/search/estimate.h"
#include "tiercel/plan/search/layout_search.h"
#include "tiercel/plan/search/planner.h"
#include "tiercel/plan/search/step_sketch.h"

namespace tiercel::testing {
namespace {

constexpr int64_t kEndless = std::numeric_limits<int64_t>::max();

/// A job on paper with arenas a few times its smallest, on a machine of random rates.
class SmallCase {
 public:
  SmallCase(JobShape shape, const Pins& pins, uint64_t seed)
      : paper_(with_whole_matrices(std::move(shape))),
        planner_(paper_.job(), pins, paper_.ports(), *alone_),
        space(paper_.job(), pins, {}) {
    std::mt19937 random(seed);
    const auto around = [&](double value) {
      return value * std::exp2(static_cast<double>(random() % 9) - 4);
    };
    machine = {.host = {around(2e11), around(2e10)},
               .device = {around(1e13), around(5e11)},
               .copied_bytes_per_second = around(1e10),
               .storage = {StorageRates::taking_turns(around(2e9), around(1e9))}};
    machine.network = {.ranks_per_host = 2, .within_host = {around(2e9), around(2e9)}};
    arenas.device_bytes = planner_.smallest_device_bytes() * static_cast<int64_t>(2 + random() % 3);
    arenas.host_bytes =
        planner_.smallest_host_bytes(arenas.device_bytes) * static_cast<int64_t>(1 + random() % 4);
  }

  double cost(const Setting& setting) const {
    const RecipePlacer placer(planner_.programs(space.recipe(setting)));
    return step_cost(placer, arenas, SearchSpace::windows(setting, arenas), machine)
        .weighted_seconds;
  }
  Plan plan(const Effort& effort) const { return planner_.plan({}, arenas, machine, effort); }

  double least_cost_of_all() const {
    double least = std::numeric_limits<double>::infinity();
    for (const Setting& setting : space.all()) least = std::min(least, cost(setting));
    return least;
  }

 private:
  static JobShape with_whole_matrices(JobShape shape) {
    shape.model.tile_values = 1 << 30;
    return shape;
  }

  std::unique_ptr<Communicator> alone_ = make_single_process();
  PaperJob paper_;
  Planner planner_;

 public:
  SearchSpace space;
  Machine machine;
  Arenas arenas;
};

TEST(Search, EqualsExhaustiveSearch) {
  for (uint64_t seed = 4; seed < 8; ++seed) {
    JobShape shape = llama_shape(seed < 6 ? 4 : 1, 256, 2, 128 << seed % 3);
    Pins pins{.micro_batch_rows = 1};
    if (seed == 6) shape.grid = {{1, 1, 2, 1}};
    shape.has_device = seed == 7;
    if (seed >= 6) pins.recompute = false;
    const SmallCase small(shape, pins, seed);
    const double least = small.least_cost_of_all();
    EXPECT_EQ(small.cost(small.plan({kEndless, kEndless}).setting), least) << "seed " << seed;
    // What a large job can afford comes close.
    EXPECT_LT(small.cost(small.plan({kEndless, 0}).setting), 1.05 * least) << "seed " << seed;
  }
}

TEST(Search, FindsWhatFitsWithNoEffort) {
  JobShape shape = llama_shape(2, 256, 2, 64);
  shape.grid = {{1, 1, 2, 1}};
  for (uint64_t seed = 0; seed < 8; ++seed) {
    shape.has_device = seed % 2 == 1;
    const SmallCase small(shape, {.micro_batch_rows = 1}, seed);
    const Arenas used = small.plan({}).schedules.arenas;
    EXPECT_LE(used.host_bytes, small.arenas.host_bytes);
    EXPECT_LE(used.device_bytes, small.arenas.device_bytes);
  }
}

TEST(Search, KeepsToItsPins) {
  JobShape shape = llama_shape(4, 256, 2, 512);
  shape.grid = {{1, 1, 2, 1}};
  for (const bool recompute : {false, true}) {
    const Pins pins{.micro_batch_rows = 1,
                    .recompute = recompute,
                    .gathers_twice = true,
                    .offloads_state = true};
    const Plan plan = SmallCase(shape, pins, 3).plan({kEndless, 0});
    EXPECT_EQ(plan.recipe.recomputed_layers, recompute ? 4 : 0);
    EXPECT_EQ(plan.recipe.regathered_layers, 4);
    // But for the norms' weights, which are too small to be worth a transfer.
    const auto optimizer = static_cast<size_t>(ChunkKind::optimizer);
    EXPECT_LT(plan.schedules.host.memory_bytes[optimizer], 64 * 1024);
  }
}

TEST(GatheredCache, DropsTheLayersThatAreNeededLast) {
  JobShape shape = llama_shape(4, 256, 2, 64);
  shape.grid = {{1, 1, 2, 1}};
  PaperJob paper(shape);
  const auto regathering_stages = [&](int64_t layers) {
    const Program step = paper.step({.overlap = false, .regathered_layers = layers});
    std::set<int32_t> stages;
    for (const Operation& operation : step.operations()) {
      if (operation.phase != Phase::forward && operation.queue == Queue::z &&
          std::string_view(operation.work.name) == "gather weights") {
        stages.insert(step.operations().back().stage - operation.stage);
      }
    }
    return stages;
  };
  // Counted from the embedding's, which ends the step. A layer has two.
  EXPECT_EQ(regathering_stages(0), std::set<int32_t>());
  EXPECT_EQ(regathering_stages(1), (std::set{1, 2}));
  EXPECT_EQ(regathering_stages(2), (std::set{1, 2, 3, 4}));
}

Cluster four_gpus_a_node() {
  return {.ranks_per_node = 4,
          .memory_bytes_per_second = 2e11,
          .cpu_flops_per_second = 4e12,
          .gpu = ClusterGpu{"", 40 * kGiB, 280e12, 19e12, 1555e9, 25e9},
          .peer_bytes_per_second = 76.0 * kGiB,
          .peer_groups = {{{1, 4}, 225.0 * kGiB}},
          .network_bytes_per_second = 80.0 * kGiB,
          .latency_seconds = 2e-6};
}

TEST(Network, GivesTheBandwidthsThatAxonnMeasuredOnPerlmutter) {
  const Network network = four_gpus_a_node().machine(64, DType::bf16).network;
  const std::map<RankGroup, double> published{{{1, 2}, 76}, {{1, 4}, 225}, {{1, 8}, 80},
                                              {{2, 2}, 76}, {{2, 4}, 40},  {{4, 2}, 20},
                                              {{8, 4}, 20}};
  for (const auto& [group, rate] : published) {
    EXPECT_EQ(network.link(group).gathered_bytes_per_second, rate * kGiB) << group.stride;
  }
}

TEST(GridSearch, EqualsExhaustiveSearch) {
  const Machine machine = four_gpus_a_node().machine(128, DType::bf16);
  for (const int64_t row_length : {128, 512, 2048}) {
    JobShape shape = llama_shape(40, 2048, 128, row_length);
    shape.has_device = true;
    shape.grid = {{1, 1, 128, 1}};
    const Arenas arenas{50 * kGiB, 4 * kGiB};
    const std::vector<CostedGrid> ranking = rank_grids(shape, arenas, machine);
    const std::vector<GridShape> all = possible_grids(shape);
    EXPECT_LT(ranking.size(), all.size());
    double least = std::numeric_limits<double>::infinity();
    for (const GridShape& grid : all) {
      shape.grid = {grid};
      least = std::min(least, sketch_seconds(shape, arenas, machine));
    }
    EXPECT_EQ(std::ranges::min(ranking, {}, &CostedGrid::seconds).seconds, least);
    EXPECT_LE(ranking.front().seconds, kClearWin * least);
  }
}

TEST(GridSearch, SplitsLayersForFewTokensAndTheBatchForMany) {
  Machine machine;
  machine.network = {.ranks_per_host = 2, .within_host = {2e8, 2e8}};
  const auto pick = [&](int64_t row_length) {
    JobShape shape = llama_shape(8, 512, 2, row_length);
    shape.grid = {{1, 1, 2, 1}};
    return rank_grids(shape, {64 * kGiB}, machine).front().shape;
  };
  EXPECT_EQ(pick(8)[2] * pick(8)[3], 1);
  EXPECT_EQ(pick(2048), (GridShape{1, 1, 2, 1}));
}

// Each rank holds the fp32 sums of its whole block, and those of 28B would not fit on one.
TEST(GridSearch, SplitsTheLayersOfALargeModelThatRunsInGroups) {
  Machine machine = four_gpus_a_node().machine(32, DType::bf16);
  machine.storage = {StorageRates::taking_turns(2e9, 2e9)};
  JobShape shape = llama_shape(80, 5120, 8192, 2048);
  shape.has_device = true;
  shape.grid = {{1, 1, 32, 1}};
  const GridShape grid = rank_grids(shape, {50 * kGiB, 38 * kGiB}, machine).front().shape;
  EXPECT_GE(grid[0] * grid[1], 2);
}

TEST(Shortcuts, CostWhatTheWholeScheduleDoes) {
  const auto alone = make_single_process();
  const Machine machine = four_gpus_a_node().machine(8, DType::bf16);
  JobShape shape = llama_shape(16, 2048, 8, 1024);
  shape.has_device = true;
  for (const GridShape& grid : {GridShape{1, 1, 8, 1}, GridShape{2, 2, 1, 2}}) {
    shape.grid = {grid};
    PaperJob paper(shape);
    const Planner planner(paper.job(), {}, paper.ports(), *alone);
    const Arenas ample{50 * kGiB, 38 * kGiB};
    const double whole =
        planner.plan(planner.batching_by_size(ample), ample, machine, {}).step_seconds;
    EXPECT_NEAR(sketch_seconds(shape, ample, machine) / whole, 1, 0.05);
  }
  shape = llama_shape(16, 1024, 1, 512);
  const Arenas tight{kGiB};
  PaperJob paper(shape);
  const double whole = Planner(paper.job(), {}, paper.ports(), *alone)
                           .plan({}, tight, {}, Effort{60'000})
                           .step_seconds;
  EXPECT_NEAR(estimate(shape, {}, tight, {}, {}, *alone).cost.seconds / whole, 1, 0.1);
}

// As in models whose first layers are dense and whose others have experts.
TEST(Shortcuts, CostEachKindOfLayer) {
  const auto with_wide_layers = [](int64_t hidden, int64_t rows, int64_t row_length) {
    LlamaParts parts = llama_parts(16, hidden);
    for (int layer = 0; layer < 4; ++layer) parts.add_layer();
    parts.mlp.width *= 4;
    return JobShape{.model = parts.finish(), .batch_rows = rows, .row_length = row_length};
  };
  const auto alone = make_single_process();
  const Machine machine = four_gpus_a_node().machine(8, DType::bf16);
  JobShape shape = with_wide_layers(2048, 8, 1024);
  shape.has_device = true;
  shape.grid = {{1, 1, 8, 1}};
  PaperJob on_gpus(shape);
  const Planner planner(on_gpus.job(), {}, on_gpus.ports(), *alone);
  const Arenas ample{50 * kGiB, 38 * kGiB};
  double whole = planner.plan(planner.batching_by_size(ample), ample, machine, {}).step_seconds;
  EXPECT_NEAR(sketch_seconds(shape, ample, machine) / whole, 1, 0.05);

  shape = with_wide_layers(1024, 1, 512);
  const Arenas tight{2 * kGiB};
  PaperJob paper(shape);
  whole = Planner(paper.job(), {}, paper.ports(), *alone)
              .plan({}, tight, {}, Effort{60'000})
              .step_seconds;
  EXPECT_NEAR(estimate(shape, {}, tight, {}, {}, *alone).cost.seconds / whole, 1, 0.1);
}

TEST(RealTokens, AreWhatThePlanCosts) {
  const auto seconds = [](int64_t row_length, RowFill fill) {
    JobShape shape = llama_shape(2, 512, 4, row_length);
    shape.fill = fill;
    PaperJob paper(shape);
    return seconds_in_endless_memory(std::make_shared<Program>(paper.step({})), {});
  };
  const double short_rows = seconds(256, {});
  EXPECT_NEAR(seconds(1024, {0.25, 0.25, 0.25}) / short_rows, 1, 0.01);
  EXPECT_LT(seconds(256, {.targets = 0.25}), 0.95 * short_rows);
}

}  // namespace
}  // namespace tiercel::testing
