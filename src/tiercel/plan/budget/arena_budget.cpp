#include "tiercel/plan/budget/arena_budget.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "tiercel/comm/agreement.h"
#include "tiercel/core/units.h"
#include "tiercel/machine/measuring.h"
#include "tiercel/model/weights/weights.h"

namespace tiercel {
namespace {

constexpr int64_t kLargestProbeBytes = 64 * kMiB;

/// Lets tests make a tiny model spill everything, which no budget could.
bool wants_smallest_arenas() {
  const char* value = std::getenv("TIERCEL_ARENA");  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr && std::string_view(value) == "smallest";
}

/// What the hardware will add to resident memory.
int64_t overhead_bytes(const MemoryDemand& demand, const Hardware& hardware) {
  int64_t state_bytes = 0;
  for (const Chunk& chunk : demand.state) state_bytes += chunk.bytes;
  // Spilled activations are allowed for by doubling.
  return hardware.cpu.workspace_bytes(demand.workload) +
         hardware.store.overhead_bytes(2 * state_bytes) + hardware.job.overhead_bytes() +
         (hardware.device != nullptr ? hardware.device->host_overhead_bytes() : 0);
}

std::string first_path_in_ram(const Hardware& hardware) {
  std::vector<std::string> paths;
  // The slash keeps a comma in a name from being read as an option.
  for (const PathStatus& path : hardware.store.paths()) {
    paths.push_back(path.name + (path.name.ends_with('/') ? "" : "/"));
  }
  for (std::string& path : hardware.job.exchange(scratch_in_ram(paths))) {
    if (!path.empty()) return std::move(path);
  }
  return {};
}

std::string offloading_remedy(std::string_view path_in_ram) {
  return fmt::format(
      "{} is in RAM, so offloading to it saves no memory: give --offload only folders on a disk.",
      path_in_ram);
}

}  // namespace

MemoryNeeds MemoryDemand::needs(int64_t hardware_bytes, int64_t device_bytes,
                                bool can_offload) const {
  const int64_t kept = can_offload ? 0 : std::max<int64_t>(held_bytes() - device_bytes, 0);
  return {.fixed_bytes =
              fixed_bytes + hardware_bytes + kWeightStreamBytes + files.bytes - files.written_bytes,
          .smallest_arena_bytes =
              std::max(smallest_host_bytes(device_bytes) + kept, kSmallestProbeBytes),
          .written_bytes = files.written_bytes};
}

std::string MemoryDemand::remedies(std::string_view path_in_ram) const {
  std::string text = fmt::format("{} needs less.", smaller_job);
  if (!files.remedy.empty()) text += " " + files.remedy;
  if (!path_in_ram.empty()) text += " " + offloading_remedy(path_in_ram);
  return text;
}

Pages ArenaBudget::probe_scratch() const {
  return Pages(std::min(memory.arena_bytes, kLargestProbeBytes) / kPageBytes * kPageBytes);
}

ArenaBudget budget_arenas(const Resources& resources, const Hardware& hardware,
                          const MemoryDemand& demand) {
  ArenaBudget budget;
  if (hardware.device != nullptr) {
    hardware.device->backend().reserve(demand.workload);
    budget.device_probe_bytes =
        device_arena_bytes(hardware.job, *hardware.device, resources.device_memory_bytes,
                           std::max(demand.smallest_device_bytes, kSmallestProbeBytes));
  }
  const bool smallest = wants_smallest_arenas();
  budget.arenas.device_bytes = smallest ? demand.smallest_device_bytes : budget.device_probe_bytes;
  budget.path_in_ram = first_path_in_ram(hardware);
  const MemoryNeeds needs = demand.needs(overhead_bytes(demand, hardware),
                                         budget.arenas.device_bytes, budget.path_in_ram.empty());
  budget.memory = divide_memory(hardware.job, resources.memory_bytes, resources.outside_bytes,
                                needs, demand.remedies(budget.path_in_ram));
  budget.arenas.host_bytes =
      smallest ? demand.smallest_host_bytes(budget.arenas.device_bytes) : budget.memory.arena_bytes;
  hardware.cpu.reserve(demand.workload);
  return budget;
}

void reserve_storage(const Hardware& hardware, const ArenaBudget& budget,
                     const RunSchedules& schedules) {
  const Footprint& host = schedules.host;
  refuse_together(hardware.job, [&] {
    const int64_t stored = host.total_storage_bytes();
    if (!budget.path_in_ram.empty() && stored > 0 &&
        schedules.arenas.host_bytes + stored > budget.memory.arena_bytes) {
      throw UserError("{} of this job do not fit in memory. {}", format_bytes(stored),
                      offloading_remedy(budget.path_in_ram));
    }
    try {
      hardware.store.reserve(host.total_storage_bytes(), host.stored_chunks);
    } catch (const UserError& refusal) {
      const size_t ranks = hardware.job.host_ranks().size();
      if (ranks == 1) throw;
      throw UserError("{} These sizes are for each of this host's {} ranks.", refusal.what(),
                      ranks);
    }
  });
}

}  // namespace tiercel
