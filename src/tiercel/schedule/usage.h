#pragma once

#include <vector>

#include "tiercel/program/program.h"

// In the planner, time is the index of an operation in its program. The same code places chunks in
// either tier of memory: device memory spills to the host's, as that spills to storage.

namespace tiercel {

/// A stretch of time in which a chunk is used without a break.
struct Visit {
  Range time;
  bool needs_content = false;  ///< Whether it depends on what the chunk held before.
  int64_t last_write = -1;     ///< The last operation that changes the chunk, if any does.
  int32_t first_stage = 0;
  int32_t last_stage = 0;
};

struct ChunkUsage {
  ChunkKind kind = ChunkKind::activations;
  int64_t bytes = 0;  ///< In whole pages.
  std::vector<Visit> visits;
  bool needed_at_end = false;  ///< Whether the next program depends on its content.
  /// When the tier below works on the chunk, which therefore has to be there.
  std::vector<int64_t> used_below;
  /// The parts of a step's groups that use the chunk, and that change it. Of a chunk with selected
  /// parts, only those are used.
  double used_share = 0;
  double changed_share = 0;
  int64_t earliest_fetch = 0;  ///< Before this time, it is not known which parts to fetch.

  bool is_state() const { return kind != ChunkKind::activations; }

  /// Gap i comes before visit i, and one more follows the last visit.
  size_t gap_count() const { return visits.size() + 1; }
  bool needed_across(size_t gap) const {
    return gap < visits.size() ? visits[gap].needs_content : needed_at_end;
  }
  /// The span of the uses below that fall within `time`.
  Range below_within(Range time) const;
};

/// One use of a chunk.
struct Touch {
  Range time;
  ChunkId chunk = 0;
  Access access = Access::read;
};

/// When a program needs each of its chunks in one tier.
struct Usage {
  int64_t duration = 0;
  std::vector<ChunkUsage> chunks;
  int32_t last_stage = 0;
  bool has_groups = false;
  double write_cost = 1;  ///< Of a byte of state, as a multiple of a fetched one.

  static Usage on_device(const Program& program);
  /// `copies` are the host's side of the transfers to and from a device.
  static Usage on_host(const Program& program, const std::vector<Touch>& copies = {});

  Range gap_time(const ChunkUsage& chunk, size_t gap) const {
    return {gap == 0 ? 0 : chunk.visits[gap - 1].time.end,
            gap < chunk.visits.size() ? chunk.visits[gap].time.begin : duration};
  }
};

}  // namespace tiercel
