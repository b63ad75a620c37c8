#pragma once

#include <functional>

#include "tiercel/core/pages.h"
#include "tiercel/job/shared_options.h"
#include "tiercel/model/config.h"
#include "tiercel/plan/budget/memory_budget.h"
#include "tiercel/plan/budget/ram_files.h"
#include "tiercel/schedule/executor/hardware.h"
#include "tiercel/schedule/recipe_placer.h"

namespace tiercel {

/// What the programs of a rank ask of its memory.
struct MemoryDemand {
  Workload workload;
  std::span<const Chunk> state;
  /// All that is added to resident memory but the arena and what the hardware takes.
  int64_t fixed_bytes = 0;
  int64_t smallest_device_bytes = 0;
  std::function<int64_t(int64_t device_bytes)> smallest_host_bytes;
  /// What the leanest step holds somewhere. It is asked for only if nothing can be offloaded.
  std::function<int64_t()> held_bytes;
  RamFiles files;
  std::string_view smaller_job = kSmallerBatch;  ///< What needs less, for a refusal.

  /// With `hardware_bytes` for the back ends, the store and the ranks' transfers.
  MemoryNeeds needs(int64_t hardware_bytes, int64_t device_bytes, bool can_offload) const;
  /// The sentences of a refusal that say how to need less.
  std::string remedies(std::string_view path_in_ram) const;
};

struct ArenaBudget {
  Arenas arenas;
  MemoryBudget memory;
  int64_t device_probe_bytes = 0;
  std::string path_in_ram;  ///< If an offload path is, nothing should go to storage.

  /// The probes borrow the memory that the arenas take later.
  Pages probe_scratch() const;
};

/// Sizes the arenas within the user's limits, and has the back ends reserve their memory. All ranks
/// call it, and all throw a UserError if the memory or the device memory of any is too small.
ArenaBudget budget_arenas(const Resources& resources, const Hardware& hardware,
                          const MemoryDemand& demand);

/// All ranks call it, and all throw a UserError if the paths of any are too small, or are in RAM
/// that the arena does not leave free.
void reserve_storage(const Hardware& hardware, const ArenaBudget& budget,
                     const RunSchedules& schedules);

}  // namespace tiercel
