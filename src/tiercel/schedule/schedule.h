#pragma once

#include <array>
#include <memory>
#include <vector>

#include "tiercel/schedule/placement.h"

namespace tiercel {

/// The sizes of a rank's two arenas.
struct Arenas {
  int64_t host_bytes = 0;
  int64_t device_bytes = 0;
};

/// For each queue, how many of its first entries have finished, or must have.
using Frontier = std::array<int32_t, kQueueCount>;

inline bool has_reached(const Frontier& progress, const Frontier& needed) {
  for (size_t queue = 0; queue < kQueueCount; ++queue) {
    if (progress[queue] < needed[queue]) return false;
  }
  return true;
}

/// An operation of the program, or else the transfer of a chunk between two tiers.
struct Entry {
  Frontier after{};  ///< Leaves out what the queue's earlier entries have waited for.
  const Operation* operation = nullptr;
  /// In Schedule::offsets: one for each operand. A transfer has the host's, then any device's.
  size_t first_offset = 0;
  ChunkId chunk = -1;
  int64_t bytes = 0;       ///< Of the transfer, on average.
  bool last_read = false;  ///< Whether storage may forget the chunk after this.
  bool on_device = false;  ///< For a checkpoint's entry: whether its chunk is in device memory.

  // For the entries of a stream:
  int32_t event = -1;  ///< Recorded after it, if another stream waits for it.
  bool awaited_by_host = false;
};

/// A program with an address for every operand, the transfers that this takes, and everything
/// that each entry waits for. The executor runs it, and the simulator costs it.
struct Schedule {
  std::shared_ptr<const Program> program;
  std::array<std::vector<Entry>, kQueueCount> queues;
  std::vector<int64_t> offsets;  ///< Of chunks, in the arena of the tier where the entry runs.

  const std::vector<Entry>& queue(Queue which) const { return queues[index_of(which)]; }
  /// Null unless a transfer moves only some parts of its chunk.
  const SelectedParts* selected_parts(const Entry& entry) const {
    return program->chunks()[entry.chunk].selected;
  }
  /// Of a transfer, in the run that is under way. Selected parts lie anywhere within them.
  int64_t moved_bytes(const Entry& entry) const {
    return program->chunks()[entry.chunk].moved_bytes(&Extent::count);
  }
  /// The bytes that a queue of transfers moves.
  int64_t traffic_bytes(Queue which) const;
};

/// The schedule of one group. `device` is empty for a program that has none. With `checkpointed`,
/// the checkpoint's queue reads each chunk that an update has changed from where it then lies, so
/// that takes no more room.
Schedule make_schedule(std::shared_ptr<const Program> program, const Placement& host,
                       const Placement& device, bool checkpointed = false, GroupRole role = {});

/// A step: the schedule of its first group, then one for all the middle groups and one for the
/// last, if it has those.
struct StepSchedules {
  struct Part {
    Schedule schedule;
    int64_t runs = 1;
  };
  std::vector<Part> parts;
  /// What runs before the groups, if anything. The first then applies the pending update.
  std::vector<Part> preludes;

  const Program& program() const { return *first().program; }
  const Schedule& first() const { return parts.front().schedule; }
  const Schedule& last() const { return parts.back().schedule; }
  const Schedule& of_group(int64_t group) const;
  /// Over the preludes and all groups.
  int64_t traffic_bytes(Queue which) const;
};

/// `updates` is as in GroupRole.
StepSchedules make_step_schedules(const std::shared_ptr<const Program>& program,
                                  const Placement& host, const Placement& device,
                                  bool updates = true);

}  // namespace tiercel
