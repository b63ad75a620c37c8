#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "tiercel/device/device.h"

namespace tiercel {

/// What one rank needs of its host's memory.
struct MemoryNeeds {
  /// What it will add to its resident memory besides the arena.
  int64_t fixed_bytes = 0;
  int64_t smallest_arena_bytes = 0;
  /// What its files in RAM take already. Those still to be written are in `fixed_bytes`.
  int64_t written_bytes = 0;

  /// All that the rank will add, with the allowances that `divide_memory` makes.
  int64_t least_bytes() const;
};

struct MemoryBudget {
  int64_t host_bytes = 0;
  int64_t host_fixed_bytes = 0;
  int64_t arena_bytes = 0;  ///< The most that this rank's arena may take.
};

inline constexpr std::string_view kSmallerBatch = "A smaller --seq-len or --batch-size";

/// Throws a UserError on all ranks if just planning the job would pass a generous budget.
void require_room_to_plan(Communicator& job, std::optional<int64_t> limit_bytes,
                          int64_t bookkeeping_bytes);

/// Shares a host's memory among its ranks: most of what is free, up to `limit_bytes`, less the
/// `outside_bytes` of the processes that launched them. All ranks call it. If any host has too
/// little, all throw a UserError with the smallest budget that would do, after the
/// sentences of `remedies`.
MemoryBudget divide_memory(Communicator& job, std::optional<int64_t> limit_bytes,
                           int64_t outside_bytes, const MemoryNeeds& needs,
                           std::string_view remedies);

/// What a rank's arena may take of its device, within `limit_bytes` for the whole process. All
/// ranks call it, and all throw a UserError if any has less than `smallest_bytes`.
int64_t device_arena_bytes(Communicator& job, const Device& device,
                           std::optional<int64_t> limit_bytes, int64_t smallest_bytes);

}  // namespace tiercel
