#include "tiercel/schedule/fit.h"

#include <algorithm>
#include <limits>

namespace tiercel {
namespace {

/// Places the load or the save around the step's homes, with whatever windows still fit.
Placement place_around(const Usage& usage, const Homes& homes, PlacementPolicy policy,
                       int64_t arena_bytes) {
  Placement placement = place(usage, policy, &homes);
  return placement.arena_bytes <= arena_bytes ? placement : place(usage, {}, &homes);
}

/// An interlude may have activations, so it gives up what it retains a part at a time.
Placement place_interlude(const Usage& usage, const Homes& homes, PlacementPolicy policy,
                          int64_t arena_bytes) {
  for (int64_t cut = arena_bytes / 64 + 1; policy.retained_bytes > 0; cut *= 4) {
    Placement placement = place(usage, policy, &homes);
    if (placement.arena_bytes <= arena_bytes) return placement;
    policy.retained_bytes -= std::min(cut, policy.retained_bytes);
  }
  return place_around(usage, homes, policy, arena_bytes);
}

RunPlacement place_run(const RunUsage& usage, const PlacementPolicy& policy, int64_t arena_bytes) {
  RunPlacement run{.step = place(usage.step, policy, nullptr)};
  if (run.step.arena_bytes <= arena_bytes) {
    run.load = place_around(usage.load, run.step.homes, policy, arena_bytes);
    run.save = place_around(usage.save, run.step.homes, policy, arena_bytes);
    for (const Usage& interlude : usage.interludes) {
      run.interludes.push_back(place_interlude(interlude, run.step.homes, policy, arena_bytes));
    }
  }
  return run;
}

}  // namespace

RunPlacement smallest_placement(const RunUsage& usage) {
  return place_run(usage, {}, std::numeric_limits<int64_t>::max());
}

std::optional<RunPlacement> fit(const RunUsage& usage, int64_t arena_bytes, int64_t window_bytes,
                                Saving saving) {
  PlacementPolicy policy{std::max<int64_t>(0, arena_bytes - 2 * window_bytes), window_bytes,
                         saving};
  // Fragmentation shows only once addresses are given out. Give back what it took, and try again.
  for (int64_t least_cut = arena_bytes / 128 + 1;; least_cut *= 2) {
    RunPlacement run = place_run(usage, policy, arena_bytes);
    const int64_t excess = run.arena_bytes() - arena_bytes;
    if (excess <= 0) return run;
    if (policy.retained_bytes == 0) return std::nullopt;
    policy.retained_bytes =
        std::max<int64_t>(0, policy.retained_bytes - std::max(excess, least_cut));
  }
}

}  // namespace tiercel
