#pragma once

#include <array>
#include <limits>
#include <memory>
#include <optional>
#include <vector>

#include "tiercel/machine/machine.h"
#include "tiercel/schedule/fit.h"
#include "tiercel/schedule/footprint.h"
#include "tiercel/schedule/schedule.h"

namespace tiercel {

/// The sizes of a rank's two arenas.
struct Arenas {
  int64_t host_bytes = 0;
  int64_t device_bytes = 0;
};

struct RunPrograms {
  std::shared_ptr<const Program> load;
  std::shared_ptr<const Program> step;
  std::shared_ptr<const Program> save;
  /// Any of these may run between two steps. Each leaves all state at the homes that the step
  /// chose.
  std::vector<std::shared_ptr<const Program>> interludes;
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

/// The windows that are worth trying in an arena, from none to the widest.
constexpr std::array<int64_t, 4> window_sizes(int64_t arena_bytes) {
  return {0, arena_bytes / 32, arena_bytes / 12, arena_bytes / 5};
}

/// Infinite if the step does not fit in memory.
struct StepCost {
  double seconds = std::numeric_limits<double>::infinity();
  /// What a search minimizes. Even hidden transfers count a little, and storage that is not there
  /// counts more than any time.
  double weighted_seconds = std::numeric_limits<double>::infinity();
  int64_t written_bytes = 0;  ///< To storage.
};

/// Places the programs of one recipe: first on the device, and then what that leaves on the host.
class RecipePlacer {
 public:
  explicit RecipePlacer(RunPrograms programs);

  int64_t smallest_device_bytes() const;
  /// Given a device arena that is at least the smallest.
  int64_t smallest_host_bytes(int64_t device_bytes) const;

  /// Of the fastest tier.
  int64_t working_set_bytes() const;

  /// Whether nothing of a step has to leave the fastest tier.
  bool stays_resident(const Arenas& arenas) const;

  StepCost cost(const Arenas& arenas, const Windows& windows, const Machine& machine) const;

  struct Choice {
    Windows windows;
    double cost_seconds = 0;  ///< Infinite if the recipe does not fit.
  };
  /// Simulates a few windows, and picks the best.
  Choice choose_windows(const Arenas& arenas, const Machine& machine) const;

  /// For windows that fit.
  RunSchedules schedules(const Arenas& arenas, const Windows& windows) const;

 private:
  std::optional<RunPlacement> place_on_device(int64_t arena_bytes, int64_t window_bytes) const;
  RunUsage host_usage(const RunPlacement& device) const;

  RunPrograms programs_;
  std::optional<RunUsage> device_usage_;
};

}  // namespace tiercel
