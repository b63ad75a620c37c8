#include "tiercel/plan/budgeted_plan.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "tiercel/comm/agreement.h"
#include "tiercel/core/host.h"
#include "tiercel/core/units.h"
#include "tiercel/model/bounds.h"
#include "tiercel/model/weights/file_memory.h"
#include "tiercel/plan/search/batching_choice.h"

namespace tiercel {
namespace {

constexpr int64_t kLargestScratchBytes = 128 * kMiB;
/// About half a second of one core, and three times that.
constexpr int64_t kFewestSearchedOperations = 60'000;
constexpr int64_t kMostSearchedOperations = 180'000;
/// Trying every setting seldom gains more than a few percent, so it may take about one.
constexpr double kSearchedOperationsPerRunSecond = 1000;

/// Completes the profile as a plan comes to need its parts. All ranks make the same calls.
class Prober {
 public:
  Prober(Profile& profile, const Planner& planner, const ArenaBudget& budget)
      : profile_(profile), planner_(planner), budget_(budget) {}

  bool knows_storage() const { return knows_storage_; }
  /// What the last measurements took of the host's memory.
  int64_t scratch_bytes() const { return scratch_bytes_; }

  void measure_for(const Batching& batching, bool needs_storage) {
    const Pages scratch(scratch_bytes_ = scratch_bytes_for(batching));
    const ProbeRoom room{scratch.span(), budget_.device_probe_bytes};
    const JobShape shape = JobShape::of(planner_.job());
    if (!timed_) {
      profile_.measure_processors(shape.precision, room);
      profile_.measure_axes(shape.grid, room);
    }
    if (std::exchange(timed_, batching) != batching) profile_.time_step(shape, batching, room);
    if (needs_storage && !std::exchange(knows_storage_, true)) profile_.measure_storage(room);
  }

 private:
  /// A step's arena is no smaller than this, so measuring does not raise the peak.
  int64_t scratch_bytes_for(const Batching& batching) const {
    int64_t state_bytes = 0;
    for (const Chunk& chunk : planner_.job().state.chunks()) state_bytes += chunk.bytes;
    const int64_t room = budget_.memory.arena_bytes - planner_.extra_bookkeeping_bytes(batching);
    const int64_t bytes =
        profile_.is_brief() ? 0 : std::min({room, state_bytes, kLargestScratchBytes});
    return std::max(bytes, kSmallestProbeBytes) / kPageBytes * kPageBytes;
  }

  Profile& profile_;
  const Planner& planner_;
  const ArenaBudget& budget_;
  std::optional<Batching> timed_;
  bool knows_storage_ = false;
  int64_t scratch_bytes_ = 0;
};

/// Free memory is never quite the same twice, so without a limit only its magnitude counts.
std::string describe_limit(std::optional<int64_t> limit_bytes, int64_t arena_bytes) {
  if (limit_bytes) return std::to_string(*limit_bytes);
  return fmt::format("2^{}", std::bit_width(static_cast<uint64_t>(arena_bytes)));
}

Effort effort_for(const JobShape& shape, int64_t steps, const Machine& machine, Communicator& job) {
  const Processor& processor = shape.has_device ? machine.device : machine.host;
  const double run_flops = 6.0 * static_cast<double>(active_parameter_count(shape.model)) *
                           static_cast<double>(shape.batch_rows * shape.row_length) *
                           static_cast<double>(steps);
  const double run_seconds = run_flops / processor.flops_per_second / shape.grid.ranks();
  const auto worth = static_cast<int64_t>(
      std::min<double>(run_seconds * kSearchedOperationsPerRunSecond, kMostSearchedOperations));
  const int64_t agreed = from_all_ranks(job, worth).front();
  return {std::max(kFewestSearchedOperations, agreed), agreed};
}

}  // namespace

MemoryDemand demand_of_training(const TrainOptions& options, const Planner& planner,
                                int64_t checkpoint_buffer_bytes, std::optional<int64_t> steps) {
  const TrainingJob& job = planner.job();
  const auto held = [&planner] {
    const SearchSpace space(planner.job(), planner.pins(),
                            planner.usual_batching(planner.micro_batch_rows().begin));
    return held_bytes(*planner.programs(space.recipe(space.leanest())).step);
  };
  return {.workload = workload_of(job.decoder.config(), job.precision, job.row_length),
          .state = job.state.chunks(),
          .fixed_bytes = planner.bookkeeping_bytes() + checkpoint_buffer_bytes +
                         file_memory_bytes(job.decoder.config()),
          .smallest_device_bytes = planner.smallest_device_bytes(),
          .smallest_host_bytes = std::bind_front(&Planner::smallest_host_bytes, &planner),
          .held_bytes = held,
          .files = outputs_in_ram(options, job.decoder.config(), job.decoder.grid(),
                                  job.state.chunks(), steps)};
}

BudgetedPlan plan_within_budget(const TrainOptions& options, const Planner& planner,
                                int64_t checkpoint_buffer_bytes, const Hardware& hardware,
                                Profile& profile, int64_t steps) {
  Communicator& job = hardware.job;
  require_room_to_plan(job, options.memory_bytes, planner.bookkeeping_bytes());
  const ArenaBudget budget =
      budget_arenas(options.resources(), hardware,
                    demand_of_training(options, planner, checkpoint_buffer_bytes, steps));
  const Arenas& arenas = budget.arenas;
  const bool can_offload = budget.path_in_ram.empty();
  const JobShape shape = JobShape::of(planner.job());
  Prober prober(profile, planner, budget);

  const auto decide = [&]() -> Profile::Decision {
    const Batching usual = planner.batching_by_size(arenas);
    std::optional<Batching> chosen = resident_batching(planner, usual, arenas);
    if (!chosen) {
      prober.measure_for(usual, can_offload && planner.spills(usual, arenas));
      Machine machine = profile.machine();
      // A job that can do without storage does not leave memory for a larger group.
      if (!prober.knows_storage()) machine.storage.capacity_bytes = 0;
      chosen = fastest_batching(planner, usual, arenas, machine);
    }
    return {chosen->micro_batch_rows, chosen->group};
  };
  const Pins& pins = planner.pins();
  std::optional<Batching> settled;
  if (!pins.micro_batch_rows || !pins.group) {
    const std::string key = fmt::format(
        "batching {}x{} in {} and {}{}: {}", pins.group.value_or(0),
        pins.micro_batch_rows.value_or(0), describe_limit(options.memory_bytes, arenas.host_bytes),
        describe_limit(options.device_memory_bytes, arenas.device_bytes),
        can_offload ? "" : " without storage", shape.key());
    if (const auto decision = profile.settle(key, decide)) {
      settled = {std::max<int64_t>(1, decision->at(0)), std::max<int64_t>(1, decision->at(1))};
    }
  }
  const Batching batching =
      settled && planner.fits(*settled, arenas) ? *settled : planner.batching_by_size(arenas);
  const bool spills = planner.spills(batching, arenas);
  // The batchings that lost may have taken more to plan than this one is allowed.
  return_free_memory();
  prober.measure_for(batching, can_offload && spills);

  std::optional<Effort> effort;
  if (spills) effort = effort_for(shape, steps, profile.machine(), job);
  Machine machine = profile.machine();
  if (!can_offload) machine.storage.capacity_bytes = 0;
  Plan plan = planner.plan(batching, arenas, machine, effort);
  reserve_storage(hardware, budget, plan.schedules);
  MemoryBudget memory = budget.memory;
  memory.host_fixed_bytes +=
      std::ssize(job.host_ranks()) * planner.extra_bookkeeping_bytes(batching);
  return {std::move(plan), memory, planner.room_for(batching, arenas), prober.scratch_bytes()};
}

}  // namespace tiercel
