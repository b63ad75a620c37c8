#pragma once

#include <vector>

#include "tiercel/schedule/retention.h"

namespace tiercel {

/// A stretch of time that a chunk spends at one address of the arena.
struct Stay {
  ChunkId chunk = 0;
  Range time;
  /// How far `time` may grow before the tier below works on the chunk, or before it is known which
  /// parts to fetch.
  Range bounds;
  int64_t offset = 0;
  bool fetched = false;       ///< Whether it starts with a fetch from the tier below.
  int64_t last_write = -1;    ///< The last operation that changes the chunk, if any does.
  bool needed_later = false;  ///< Whether the tier below must have its content when it ends.

  bool written_back() const { return needed_later && last_write >= 0; }
};

/// By chunk, up to the last that is state: its address in the arena for the whole run, or
/// kHomeBelow.
using Homes = std::vector<int64_t>;
inline constexpr int64_t kHomeBelow = -1;

struct PlacementPolicy {
  int64_t retained_bytes = 0;  ///< What chunks may fill, apart from the two windows.
  int64_t window_bytes = 0;    ///< How far reads run ahead of their use, and writes behind.
  Saving saving = Saving::traffic;
};

/// Where every chunk of a program is at every time.
struct Placement {
  std::vector<Stay> stays;  ///< By chunk, then by time.
  Homes homes;
  int64_t arena_bytes = 0;

  bool is_home_of(ChunkId chunk) const {
    return chunk < std::ssize(homes) && homes[chunk] != kHomeBelow;
  }
  /// The lower tier's side of the fetches and the write-backs. If some groups skip operations, what
  /// is fetched may stay unchanged and not be written back, so that tier has to keep its copy.
  std::vector<Touch> transfers(bool groups_skip = false) const;
};

/// Places a program's chunks. The programs of a run share the `homes` of the one that chose them,
/// which is given null. Fragmentation may make the arena larger than the policy asks.
Placement place(const Usage& usage, const PlacementPolicy& policy, const Homes* homes);

}  // namespace tiercel
