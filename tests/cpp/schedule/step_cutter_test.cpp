#include <gtest/gtest.h>

#include <future>
#include <thread>

#include "support/scenario.h"
#include "support/thread_job.h"
#include "tiercel/core/stopwatch.h"
#include "tiercel/engine/run/rank_trainer.h"
#include "tiercel/model/weights/weights.h"

namespace tiercel::testing {
namespace {

struct CutRun {
  int64_t steps = 0;
  double seconds = 0;
  std::vector<float> weights;
  bool has_cause = false;
};

/// Fails to read some chunks.
struct LossyStore final : ChunkStore {
  explicit LossyStore(ChunkStore& store) : store(store) {}

  void read(ChunkId chunk, std::span<std::byte> bytes, Completion done) override {
    if (is_lost(chunk)) return done(std::make_exception_ptr(RunError("it is lost")));
    store.read(chunk, bytes, std::move(done));
  }
  void write(ChunkId chunk, std::span<const std::byte> bytes, Completion done) override {
    store.write(chunk, bytes, std::move(done));
  }
  void divide(ChunkId chunk, int64_t part_bytes) override { store.divide(chunk, part_bytes); }
  void read_runs(ChunkId chunk, std::span<std::byte> bytes, std::span<const Range> wanted,
                 Completion done) override {
    store.read_runs(chunk, bytes, wanted, std::move(done));
  }
  void probe(std::span<std::byte> buffer) override { store.probe(buffer); }
  void reserve(int64_t bytes, int64_t chunks) override { store.reserve(bytes, chunks); }
  void discard(ChunkId chunk) override { store.discard(chunk); }
  void cancel() override { store.cancel(); }
  bool is_paused() const override { return store.is_paused(); }
  std::vector<PathStatus> paths() const override { return store.paths(); }
  int64_t overhead_bytes(int64_t bytes) const override { return store.overhead_bytes(bytes); }

  ChunkStore& store;
  std::function<bool(ChunkId)> is_lost = [](ChunkId /*chunk*/) { return false; };
};

/// What happens on the last rank.
struct Trouble {
  std::optional<double> cut_seconds;
  std::optional<ChunkKind> lost_after_first_step;  ///< Of weights, only frozen ones are lost.
};

/// Takes `steps`, unless one is cut short.
CutRun run_and_cut(const Settings& settings, const Scenario& scenario, const Hardware& given,
                   int64_t steps, const Trouble& trouble) {
  const auto ignore = [](double /*fraction*/) {};
  LossyStore store(given.store);
  RankTrainer trainer(settings, {given.cpu, given.device, store, given.job}, {});
  given.cpu.reserve(trainer.workload());
  if (given.device != nullptr) given.device->backend().reserve(trainer.workload());
  trainer.adopt(scenario.plan(trainer.planner()), nullptr);
  trainer.load(*random_weights(settings.model, settings.batches.seed), ignore);
  const auto batches = synthetic_batches(settings.batches);

  CutRun run;
  store.is_lost = [&](ChunkId chunk) {
    const ChunkKind kind = trainer.plan().schedules.step.program().chunks()[chunk].kind;
    return run.steps > 0 && kind == trouble.lost_after_first_step &&
           (kind != ChunkKind::weights || trainer.cutter().can_spare(chunk));
  };
  const std::future<void> cutting = std::async(std::launch::async, [&] {
    if (!trouble.cut_seconds) return;
    std::this_thread::sleep_for(std::chrono::duration<double>(*trouble.cut_seconds));
    trainer.cutter().cut();
  });
  const Stopwatch watch;
  while (run.steps < steps && trainer.step(*batches, run.steps, ignore)) ++run.steps;
  run.seconds = watch.seconds();
  run.has_cause = trainer.cutter().cause() != nullptr;
  trainer.save(
      [&](ParameterId /*parameter*/, std::span<float> master) {
        run.weights.insert(run.weights.end(), master.begin(), master.end());
      },
      ignore);
  return run;
}

std::vector<CutRun> run_and_cut(const Settings& settings, const Scenario& scenario, int64_t steps,
                                const Trouble& trouble = {}) {
  std::vector<CutRun> runs(Grid{settings.grid}.ranks());
  run_thread_job(static_cast<int>(runs.size()), [&](Communicator& job) {
    runs[job.rank()] = scenario.with_hardware(settings, job, [&](const Hardware& hardware) {
      const bool is_last = job.rank() + 1 == job.ranks();
      return run_and_cut(settings, scenario, hardware, steps, is_last ? trouble : Trouble());
    });
  });
  return runs;
}

TEST(StepCutter, SurvivesTheLossOfWhatIsNotTrained) {
  const Settings settings = adapted_settings(1);
  const Scenario smallest{.host_room = 1};
  const CutRun one_step = run_and_cut(settings, {}, 1)[0];
  for (const ChunkKind kind : {ChunkKind::weights, ChunkKind::activations}) {
    const CutRun cut = run_and_cut(settings, smallest, 3, {.lost_after_first_step = kind})[0];
    EXPECT_TRUE(cut.has_cause);
    EXPECT_EQ(cut.steps, 1);
    EXPECT_TRUE(cut.weights == one_step.weights);
  }
  smallest.with_hardware(settings, *make_single_process(), [&](const Hardware& hardware) {
    const Trouble fatal{.lost_after_first_step = ChunkKind::optimizer};
    EXPECT_THROW(run_and_cut(settings, smallest, hardware, 3, fatal), RunError);
  });
}

TEST(StepCutter, LeavesTheStateOfTheStepBefore) {
  constexpr std::array<GridShape, 4> kGrids{
      {{1, 1, 1, 1}, {1, 1, 2, 1}, {2, 1, 1, 1}, {1, 1, 1, 2}}};
  for (uint64_t seed = 0; seed < 16; ++seed) {
    Settings settings = seed % 5 == 0 ? adapted_settings(seed) : varied_settings(seed);
    settings.grid = kGrids[seed / 2 % kGrids.size()];
    settings.model.vocabulary = settings.batches.vocabulary = 601;  // So owners look up tokens.
    settings.batches.batch_rows = 8;
    settings.batches.row_length = 9;
    settings.batches.steps = 1'000'000;
    const Batching batching{1, seed % 3 == 0 ? 1 : kWholeStep};
    const Scenario scenario = in_groups(Scenario::random(seed, seed % 2 == 1), batching);
    const double step_seconds = run_and_cut(settings, scenario, 1)[0].seconds;
    const auto cut = run_and_cut(settings, scenario, *settings.batches.steps,
                                 {step_seconds * (1 + static_cast<double>(seed) / 15)});
    const auto whole = run_and_cut(settings, in_groups({}, batching), cut[0].steps);
    for (size_t rank = 0; rank < cut.size(); ++rank) {
      EXPECT_EQ(cut[rank].steps, whole[rank].steps) << "seed " << seed;
      EXPECT_TRUE(cut[rank].weights == whole[rank].weights) << "seed " << seed;
    }
  }
}

}  // namespace
}  // namespace tiercel::testing
