#include <gtest/gtest.h>

#include <fstream>

#include "support/simulated_device.h"
#include "support/small_job.h"
#include "support/temp_folder.h"
#include "support/thread_job.h"
#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/core/pages.h"
#include "tiercel/core/units.h"
#include "tiercel/machine/simulator.h"
#include "tiercel/plan/forecast/plan_watch.h"
#include "tiercel/plan/search/planner.h"

namespace tiercel::testing {
namespace {

/// One rank's hardware, with a path whose cap keeps its probes short.
struct Rank {
  Rank(const std::filesystem::path& folder, Communicator& job)
      : options{folder / "cache", 1, {folder.string() + "/disk,rate=40MB/s,size=3MB"}},
        store(open_chunk_store(
            {.paths = options.paths, .host_ranks = static_cast<int>(job.host_ranks().size())})),
        hardware{*cpu, nullptr, *store, job} {}

  Profile profile() const { return {hardware, options}; }

  ProfileOptions options;
  std::unique_ptr<Backend> cpu = make_cpu_backend({});
  std::unique_ptr<ChunkStore> store;
  Hardware hardware;
  Pages scratch{kSmallestProbeBytes};
  ProbeRoom room{scratch.span(), kSmallestProbeBytes};
};

class Profiling : public ::testing::Test {
 protected:
  Profile measured() const {
    Profile profile = rank_.profile();
    profile.measure_processors(DType::bf16, rank_.room);
    profile.time_step(shape_, {}, rank_.room);
    return profile;
  }
  std::optional<Profile::Decision> settle(int64_t answer) const {
    return rank_.profile().settle("question", [&] { return Profile::Decision{answer}; });
  }
  Plan spilling_plan(const Machine& machine) {
    const Planner planner(paper_.job(), {}, paper_.ports(), *job_);
    return planner.plan({}, {planner.smallest_host_bytes(0)}, machine, Effort{});
  }
  /// A step in which the host and storage take so many times what was predicted.
  static Timeline timeline(const Plan& plan, const Machine& machine, double slowness) {
    const auto at = [&](double seconds) {
      return Clock::time_point(
          std::chrono::round<Clock::duration>(std::chrono::duration<double>(seconds * slowness)));
    };
    Timeline result;
    const Simulation simulation = simulate(plan.schedules.step.first(), machine);
    for (size_t queue = 0; queue < kQueueCount; ++queue) {
      for (const auto& [start, end] : simulation.spans[queue]) {
        result[queue].push_back({at(start), at(end)});
      }
    }
    return result;
  }

  TempFolder folder_;
  std::unique_ptr<Communicator> job_ = make_single_process();
  Rank rank_{folder_.path(), *job_};
  JobShape shape_ = llama_shape(12, 128, 1, 16);
  PaperJob paper_{shape_};
};

TEST_F(Profiling, EveryOperationIsTimedOnceForAMachine) {
  const Machine first = measured().machine();
  const Program step = paper_.step({.recomputed_layers = 12});
  for (const Operation& operation : step.operations()) {
    EXPECT_TRUE(first.host.timed_seconds.contains(signature_of(operation))) << operation.work.name;
  }
  const Machine second = measured().machine();
  EXPECT_EQ(second.host.flops_per_second, first.host.flops_per_second);
  EXPECT_EQ(second.host.timed_seconds, first.host.timed_seconds);
  rank_.options.threads = 2;
  EXPECT_NE(measured().machine().host.timed_seconds, first.host.timed_seconds);
}

TEST_F(Profiling, ADeviceIsTimedInItsOwnMemory) {
  const auto device = make_simulated_device();
  rank_.hardware.device = device.get();
  shape_ = llama_shape(1, 64, 1, 8);
  shape_.model.tile_values = 1 << 20;
  shape_.has_device = true;
  const Machine machine = measured().machine();
  EXPECT_TRUE(machine.device.slowness.contains("attention gradient"));
  EXPECT_TRUE(machine.host.slowness.contains("adamw"));
}

TEST_F(Profiling, TheFirstDecisionStands) {
  EXPECT_EQ(settle(1), Profile::Decision{1});
  EXPECT_EQ(settle(2), Profile::Decision{1});
}

TEST_F(Profiling, ADecisionThatCannotBeKeptIsNotTaken) {
  std::ofstream(rank_.options.folder) << "a file where the folder should be";
  EXPECT_EQ(settle(1), std::nullopt);
}

TEST_F(Profiling, ADamagedFileIsMeasuredAnew) {
  settle(1);
  auto file = std::filesystem::directory_iterator(rank_.options.folder)->path();
  if (file.extension() == ".lock") file.replace_extension();
  for (const char* content : {"", "{\"entries\": {\"question\": [1", "[]", R"({"entries": 3})",
                              R"({"entries": {"question": [-1, 0, 0, 0, 1e300]}})"}) {
    std::ofstream(file) << content;
    EXPECT_EQ(settle(2), Profile::Decision{2}) << content;
  }
}

TEST_F(Profiling, RanksTakeTheFirstOnesDecisionAndTheirPartOfAPath) {
  run_thread_job(2, [&](Communicator& job) {
    const Rank rank(folder_.path() / "shared", job);
    Profile profile = rank.profile();
    EXPECT_EQ(profile.settle("question", [&] { return Profile::Decision{7 + job.rank()}; }),
              Profile::Decision{7});
    profile.measure_groups(rank.room);
    EXPECT_TRUE(profile.machine().network.groups.contains({1, 2}));
    profile.measure_storage(rank.room);
    const auto sharers = static_cast<double>(job.host_ranks().size());
    EXPECT_LE(profile.machine().storage.paths.at(0).mixed_bytes_per_second, 40e6 / sharers);
  });
}

TEST_F(Profiling, ARunThatDriftsWarnsOnceAndCorrectsTheNextPlan) {
  Profile profile = measured();
  profile.measure_storage(rank_.room);
  const Machine probed = profile.machine();
  const Plan plan = spilling_plan(probed);
  const auto warnings_at = [&](double slowness) {
    PlanWatch watch(plan, profile);
    std::vector<std::string> warnings;
    for (int step = 0; step < 12; ++step) {
      // One slow step is no drift.
      const double seconds = plan.step_seconds * (step == 7 ? 9 : slowness);
      const auto warning = watch.add(timeline(plan, probed, slowness), seconds);
      if (warning) warnings.push_back(*warning);
    }
    return warnings;
  };
  EXPECT_EQ(warnings_at(1.2).size(), 0);
  const std::vector<std::string> warnings = warnings_at(3);
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_NE(warnings[0].find("the plan predicted"), std::string::npos);

  Profile next = measured();
  next.measure_storage(rank_.room);
  EXPECT_TRUE(next.machine().storage.sustained);
  EXPECT_NEAR(simulate(plan.schedules.step, next.machine()).seconds / plan.step_seconds, 3, 0.1);
}

}  // namespace
}  // namespace tiercel::testing
