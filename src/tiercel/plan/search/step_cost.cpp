#include "tiercel/plan/search/step_cost.h"

#include <algorithm>
#include <optional>

#include "tiercel/machine/simulator.h"

namespace tiercel {
namespace {

/// Hidden transfers are not free: they wear the disk, and leave less slack for a slow moment.
constexpr double kHiddenStorageWeight = 0.05;
constexpr double kHiddenCopyWeight = 0.01;
constexpr double kSecondsPerMissingByte = 1;

}  // namespace

StepCost step_cost(const RecipePlacer& placer, const Arenas& arenas, const Windows& windows,
                   const Machine& machine) {
  const std::optional<PlacedStep> placed = placer.place_step(arenas, windows);
  if (!placed) return {};
  const StepSchedules& step = placed->schedules;
  const auto moved = [&](Queue in, Queue out) {
    return static_cast<double>(step.traffic_bytes(in) + step.traffic_bytes(out));
  };
  const double stored = moved(Queue::read, Queue::write);
  const int64_t missing =
      stored <= static_cast<double>(machine.storage.capacity_bytes)
          ? 0
          : Footprint(placed->host_usage, placed->host_placement).total_storage_bytes() -
                machine.storage.capacity_bytes;
  const Duration duration = simulate(step, machine);
  const double seconds = duration.seconds;
  return {seconds,
          seconds + kHiddenStorageWeight * stored / machine.storage.rates.mixed_bytes_per_second +
              kHiddenCopyWeight * moved(Queue::upload, Queue::download) /
                  machine.copied_bytes_per_second +
              kSecondsPerMissingByte * static_cast<double>(std::max<int64_t>(missing, 0)),
          step.traffic_bytes(Queue::write), duration.busy_seconds};
}

Windows fastest_windows(const RecipePlacer& placer, const Arenas& arenas, const Machine& machine) {
  Windows best;
  double best_seconds = step_cost(placer, arenas, best, machine).weighted_seconds;
  const auto widen = [&](int64_t Windows::*window, int64_t arena_bytes) {
    Windows windows = best;
    for (const int64_t bytes : window_sizes(arena_bytes)) {
      if (bytes == 0) continue;
      windows.*window = bytes;
      const double seconds = step_cost(placer, arenas, windows, machine).weighted_seconds;
      if (seconds < best_seconds) {
        best = windows;
        best_seconds = seconds;
      }
    }
  };
  widen(&Windows::device_bytes, arenas.device_bytes);
  widen(&Windows::host_bytes, arenas.host_bytes);
  return best;
}

}  // namespace tiercel
