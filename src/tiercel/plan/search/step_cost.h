#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "tiercel/machine/rates.h"
#include "tiercel/schedule/recipe_placer.h"

namespace tiercel {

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
  double busy_seconds = 0;    ///< As in Duration.

  /// Beyond ten times the seconds, the weight is that of storage which is not there.
  bool fits() const { return weighted_seconds < 10 * seconds; }
};

/// Places the step, and simulates it at the machine's rates.
StepCost step_cost(const RecipePlacer& placer, const Arenas& arenas, const Windows& windows,
                   const Machine& machine);

/// Tries a few, one tier after the other. None if the step fits with none of them.
Windows fastest_windows(const RecipePlacer& placer, const Arenas& arenas, const Machine& machine);

}  // namespace tiercel
