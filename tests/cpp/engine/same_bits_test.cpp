#include <gtest/gtest.h>

#include <array>

#include "support/scenario.h"
#include "tiercel/model/blocks/owner_lookup.h"

namespace tiercel::testing {
namespace {

TEST(SameBits, WhereverChunksLive) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    const Settings settings = varied_settings(seed);
    const TinyRun in_memory = Scenario().run(settings);
    EXPECT_LT(in_memory.losses.back(), in_memory.losses.front());
    EXPECT_TRUE(Scenario::random(seed, false).run(settings) == in_memory) << "seed " << seed;
    EXPECT_TRUE(Scenario::random(seed, true).run(settings) == in_memory) << "device, seed " << seed;
  }
}

TEST(SameBits, OnAGridOfDevices) {
  constexpr std::array<GridShape, 4> kGrids{
      {{2, 1, 2, 1}, {1, 2, 1, 2}, {1, 1, 2, 2}, {2, 2, 1, 1}}};
  for (uint64_t seed = 0; seed < kGrids.size(); ++seed) {
    Settings settings = varied_settings(seed);
    settings.batches.steps = 2;
    settings.grid = kGrids[seed];
    const std::vector<TinyRun> in_memory = run_on_grid(settings, {});
    EXPECT_TRUE(run_on_grid(settings, Scenario::random(seed, false)) == in_memory) << seed;
    EXPECT_TRUE(run_on_grid(settings, Scenario::random(seed, true)) == in_memory) << seed;
  }
}

TEST(Grid, AgreesWithOneProcess) {
  for (const GridShape& grid :
       {GridShape{4, 1, 1, 1}, GridShape{2, 2, 2, 1}, GridShape{1, 1, 1, 3}}) {
    Settings settings = varied_settings(2);
    settings.optimizer.moments = MomentFormat::fp32;
    const TinyRun alone = Scenario().run(settings);
    settings.grid = grid;
    const TinyRun shared = run_on_grid(settings, {}).back();
    for (size_t step = 0; step < alone.losses.size(); ++step) {
      EXPECT_NEAR(shared.losses[step] / alone.losses[step], 1, 2e-5);
      EXPECT_NEAR(shared.gradient_norms[step] / alone.gradient_norms[step], 1, 1e-4);
    }
  }
}

// The odd width cuts the owners' runs of the table in the middle of rows.
TEST(SameBits, WhenOwnersLookUpTokens) {
  for (uint64_t seed = 0; seed < 3; ++seed) {
    Settings settings = varied_settings(seed);
    settings.model.vocabulary = settings.batches.vocabulary = 601;
    settings.batches.row_length = 9;
    settings.batches.batch_rows = 8;
    settings.grid = seed == 0 ? GridShape{1, 1, 2, 2} : GridShape{2, 1, 2, 1};
    ASSERT_TRUE(looks_up_at_owners(settings.model, Grid{settings.grid}, 8, 9));
    const std::vector<TinyRun> in_memory = run_on_grid(settings, {});
    EXPECT_TRUE(run_on_grid(settings, Scenario::random(seed, false)) == in_memory) << seed;
    EXPECT_TRUE(run_on_grid(settings, Scenario::random(seed, true)) == in_memory) << seed;
  }
}

TEST(SameBits, OfAdapters) {
  constexpr std::array<GridShape, 6> kGrids{
      {{1, 1, 1, 1}, {1, 1, 1, 1}, {1, 1, 1, 1}, {2, 2, 1, 1}, {1, 1, 2, 2}, {2, 1, 1, 2}}};
  for (uint64_t seed = 0; seed < kGrids.size(); ++seed) {
    Settings settings = adapted_settings(seed);
    settings.grid = kGrids[seed];
    const std::vector<TinyRun> in_memory = run_on_grid(settings, {});
    EXPECT_GT(in_memory[0].gradient_norms.back(), 0);
    EXPECT_TRUE(run_on_grid(settings, Scenario::random(seed, false)) == in_memory) << seed;
    EXPECT_TRUE(run_on_grid(settings, Scenario::random(seed, true)) == in_memory) << seed;
  }
}

// Seven rows make two to seven groups, of which the last is often short.
TEST(SameBits, InGroups) {
  for (uint64_t seed = 0; seed < 18; ++seed) {
    Settings settings = seed < 12 ? varied_settings(seed) : adapted_settings(seed);
    settings.batches.batch_rows = 7;
    settings.batches.row_length = 12;
    const Batching batching{static_cast<int64_t>(1 + seed / 3 % 2),
                            static_cast<int64_t>(1 + seed / 2 % 3)};
    const TinyRun in_memory = in_groups({}, batching).run(settings);
    for (const bool on_device : {false, true}) {
      EXPECT_TRUE(in_groups(Scenario::random(seed, on_device), batching).run(settings) == in_memory)
          << "seed " << seed << (on_device ? " on a device" : "");
    }
    const Scenario smallest{.on_device = seed % 2 == 0, .host_room = 1, .device_room = 1};
    EXPECT_TRUE(in_groups(smallest, batching).run(settings) == in_memory) << "smallest, " << seed;
  }
}

TEST(SameBits, InGroupsOnAGrid) {
  constexpr std::array<GridShape, 6> kGrids{
      {{2, 1, 2, 1}, {1, 2, 1, 2}, {1, 1, 2, 2}, {2, 2, 1, 1}, {1, 1, 3, 1}, {1, 1, 2, 2}}};
  for (uint64_t seed = 0; seed < kGrids.size(); ++seed) {
    Settings settings = seed < 5 ? varied_settings(seed) : adapted_settings(seed);
    settings.batches.steps = 2;
    settings.batches.batch_rows = 9;
    settings.batches.row_length = 8;
    settings.grid = kGrids[seed];
    const Batching batching{1, static_cast<int64_t>(1 + seed % 2)};
    const std::vector<TinyRun> in_memory = run_on_grid(settings, in_groups({}, batching));
    for (const bool on_device : {false, true}) {
      const Scenario scenario = in_groups(Scenario::random(seed, on_device), batching);
      EXPECT_TRUE(run_on_grid(settings, scenario) == in_memory) << seed << " " << on_device;
    }
  }
}

// On the last two grids, some ranks have no row left for the last group.
TEST(Groups, AgreeWithOneGroup) {
  for (const GridShape& grid : {GridShape{1, 1, 1, 1}, GridShape{2, 2, 1, 1}, GridShape{2, 1, 2, 1},
                                GridShape{1, 1, 2, 2}}) {
    Settings settings = varied_settings(2);
    settings.optimizer.moments = MomentFormat::fp32;
    settings.batches.batch_rows = 9;
    const TinyRun whole = Scenario().run(settings);
    ASSERT_GT(whole.gradient_norms.front(), settings.optimizer.clip);
    settings.grid = grid;
    const TinyRun grouped = run_on_grid(settings, in_groups({}, {1, grid[2] == 1 ? 2 : 1})).back();
    for (size_t step = 0; step < whole.losses.size(); ++step) {
      EXPECT_NEAR(grouped.losses[step] / whole.losses[step], 1, 2e-5);
      EXPECT_NEAR(grouped.gradient_norms[step] / whole.gradient_norms[step], 1, 1e-4);
    }
  }
}

// Each sum has the same terms in the same order, unless the embedding and the head share one.
TEST(Groups, SumAnUntiedModelsGradientsAsOneGroupDoes) {
  const Settings settings = varied_settings(5);
  ASSERT_TRUE(settings.precision == DType::f32 && !settings.model.tied_embeddings);
  EXPECT_TRUE(in_groups({}, {1, 1}).run(settings).weights == Scenario().run(settings).weights);
}

TEST(FrozenWeights, HaveNoOtherStateAndAreOnlyRead) {
  const Settings settings = adapted_settings(1);
  const Decoder decoder(settings.model, {settings.grid, 0});
  const ShardedState state(decoder.parameters(), decoder.grid(), settings.precision,
                           settings.optimizer, 0);
  std::set<ChunkId> frozen;
  for (ParameterId id = 0; id < std::ssize(decoder.parameters()); ++id) {
    if (decoder.parameters()[id].frozen) frozen.insert(state.shard(id).weights.chunk);
  }
  EXPECT_EQ(state.chunks().size(),
            frozen.size() + 3 * (decoder.parameters().size() - frozen.size()));
  const auto inspect = [&](Plan& plan) {
    const auto transfers = [&](Queue queue) {
      return std::ranges::count_if(
          plan.schedules.step.first().queue(queue),
          [&](const Entry& entry) { return frozen.contains(entry.chunk); });
    };
    EXPECT_GT(transfers(Queue::read), 0);
    EXPECT_EQ(transfers(Queue::write) + transfers(Queue::download), 0);
  };
  for (const bool on_device : {false, true}) {
    Scenario{.on_device = on_device, .host_room = 1, .device_room = 1, .inspect = inspect}.run(
        settings);
  }
}

TEST(FrozenWeights, AreNotSentBetweenReplicas) {
  Settings settings = adapted_settings(1);
  settings.grid = {1, 1, 1, 2};
  Scenario scenario;
  scenario.inspect = [&](Plan& plan) {
    int64_t gathered = 0;
    for (const Operation& operation : plan.schedules.step.program().operations()) {
      const bool gathers = operation.queue == queue_of(Axis::d) &&
                           operation.collective == CollectiveKind::all_gather;
      if (gathers) gathered += operation.operands[1].value.size();
    }
    EXPECT_EQ(gathered, adapter_parameter_count(settings.model));
  };
  run_on_grid(settings, scenario);
}

// Proves that the tests above would notice. It races on purpose, so sanitizers must not run it.
TEST(MissingDependency, ChangesTheResult) {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
  GTEST_SKIP() << "races on purpose";
#endif
  const Settings settings = varied_settings(0);
  const TinyRun right = Scenario().run(settings);
  using Edge = std::pair<Queue, Queue>;
  for (const Edge& edge :
       {Edge{Queue::download, Queue::device}, Edge{Queue::write, Queue::download}}) {
    Scenario scenario{.on_device = true, .host_room = 1, .device_room = 1};
    // Only an edge to a chunk of state is cut, so that no token id is ever garbage.
    scenario.inspect = [&](Plan& plan) {
      Schedule& step = plan.schedules.step.parts.front().schedule;
      const auto entry =
          std::ranges::find_if(step.queues[index_of(edge.first)], [&](const Entry& e) {
            return e.after[index_of(edge.second)] > 0 &&
                   step.program->chunks()[e.chunk].kind != ChunkKind::activations;
          });
      entry->after[index_of(edge.second)] = 0;
    };
    bool noticed = false;
    for (; !noticed && scenario.seed < 20; ++scenario.seed) {
      try {
        noticed = scenario.run(settings) != right;
      } catch (const RunError&) {
        noticed = true;
      }
    }
    EXPECT_TRUE(noticed);
  }
}

}  // namespace
}  // namespace tiercel::testing
