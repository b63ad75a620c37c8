#pragma once

#include <optional>
#include <vector>

#include "tiercel/schedule/placement.h"

namespace tiercel {

/// The programs of a run in one tier, where they share an arena and the homes in it.
struct RunUsage {
  Usage load;
  Usage step;
  Usage save;
  std::vector<Usage> interludes;
};

struct RunPlacement {
  Placement load;
  Placement step;
  Placement save;
  std::vector<Placement> interludes;

  int64_t arena_bytes() const {
    int64_t bytes = std::max({load.arena_bytes, step.arena_bytes, save.arena_bytes});
    for (const Placement& interlude : interludes) bytes = std::max(bytes, interlude.arena_bytes);
    return bytes;
  }
};

/// Nothing stays in memory longer than an operation uses it.
RunPlacement smallest_placement(const RunUsage& usage);
inline int64_t smallest_arena_bytes(const RunUsage& usage) {
  return smallest_placement(usage).arena_bytes();
}

/// Keeps as much in memory as `arena_bytes` allows beside the windows. With no window, this
/// succeeds whenever the arena is at least the smallest.
std::optional<RunPlacement> fit(const RunUsage& usage, int64_t arena_bytes, int64_t window_bytes,
                                Saving saving);

}  // namespace tiercel
