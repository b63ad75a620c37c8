#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "tiercel/schedule/fit.h"
#include "tiercel/schedule/footprint.h"
#include "tiercel/schedule/schedule.h"

namespace tiercel {

struct RunPrograms {
  std::shared_ptr<const Program> load;
  std::shared_ptr<const Program> step;
  std::shared_ptr<const Program> save;
  /// Any of these may run between two steps. Each leaves all state at the homes that the step
  /// chose.
  std::vector<std::shared_ptr<const Program>> interludes;
  /// The last so many of those are the preludes of every step, which each run this often.
  std::vector<int64_t> prelude_runs;
  bool takes_checkpoints = true;  ///< If not, the checkpointed schedules stay empty.
};

struct RunSchedules {
  Schedule load;
  StepSchedules step;
  Schedule save;
  /// A step's first group and the save, when they also hand the state to a checkpoint.
  Schedule checkpointed_group;
  Schedule checkpointed_save;
  std::vector<Schedule> interludes;
  Arenas arenas;  ///< What they really use.
  Footprint host;
  Footprint device;
  MemoryCurve host_curve;  ///< Over a group, like the next.
  MemoryCurve device_curve;
};

/// How the arenas are divided between what stays and what is in transit.
struct Windows {
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;
  Saving saving = Saving::traffic;
};

/// The step alone, for a planner to weigh.
struct PlacedStep {
  StepSchedules schedules;
  Usage host_usage;
  Placement host_placement;
};

/// Places the programs of one recipe: first on the device, and then what that leaves on the host.
class RecipePlacer {
 public:
  explicit RecipePlacer(RunPrograms programs);

  int64_t smallest_device_bytes() const;
  /// Given a device arena that is at least the smallest.
  int64_t smallest_host_bytes(int64_t device_bytes) const;
  /// Both at once, and far more quickly, for a device that keeps nothing.
  Arenas smallest_arenas() const;

  /// Of the fastest tier.
  int64_t working_set_bytes() const;

  /// Whether nothing of a step has to leave the fastest tier.
  bool stays_resident(const Arenas& arenas) const;

  /// Nothing if the step does not fit.
  std::optional<PlacedStep> place_step(const Arenas& arenas, const Windows& windows) const;

  /// Nothing if the run does not fit. It frees what it is done with, for the sake of long steps.
  std::optional<RunSchedules> place_run(const Arenas& arenas, const Windows& windows) &&;
  /// For windows that fit.
  RunSchedules schedules(const Arenas& arenas, const Windows& windows) const;

 private:
  /// Just what describes the device's memory.
  RunSchedules begin_run(const RunPlacement& device) const;
  std::optional<RunSchedules> complete_run(RunSchedules run, const RunPlacement& device,
                                           const Arenas& arenas, const Windows& windows) const;
  std::optional<RunPlacement> place_on_device(int64_t arena_bytes, int64_t window_bytes) const;
  RunUsage host_usage(const RunPlacement& device) const;
  size_t first_prelude() const;
  StepSchedules step_schedules(const RunPlacement& host, const RunPlacement& device) const;

  RunPrograms programs_;
  std::optional<RunUsage> device_usage_;
};

}  // namespace tiercel
