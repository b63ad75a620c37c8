#include "tiercel/plan/budget/memory_budget.h"

#include <algorithm>

#include "tiercel/comm/agreement.h"
#include "tiercel/core/host.h"
#include "tiercel/core/pages.h"
#include "tiercel/core/units.h"

namespace tiercel {
namespace {

/// Thread stacks, library code that has yet to run, and the caller's progress display.
constexpr int64_t kUnplannedBytes = 12 * kMiB;
/// Resident memory differs a little between runs, and the budget that we name has to work.
constexpr int64_t kVariationBytes = 3 * kMiB;
/// A device's libraries load their kernels when they first need them.
constexpr int64_t kUnplannedDeviceBytes = 512 * kMiB;

struct RankMemory {
  MemoryNeeds needs;
  int64_t outside_bytes = 0;
  int64_t resident_bytes = 0;
  int64_t available_bytes = 0;
};

}  // namespace

int64_t MemoryNeeds::least_bytes() const {
  return fixed_bytes + smallest_arena_bytes + written_bytes + kUnplannedBytes + kVariationBytes;
}

void require_room_to_plan(Communicator& job, std::optional<int64_t> limit_bytes,
                          int64_t bookkeeping_bytes) {
  // A small job is always planned, so that its refusal can name the exact budget.
  const int64_t available = available_memory_bytes();
  const int64_t room = std::max(std::min(limit_bytes.value_or(available), available), 256 * kMiB);
  refuse_together(job, [&] {
    if (bookkeeping_bytes <= room) return;
    throw UserError(
        "a group has so many micro-batches that its schedule alone would take {}. Give a smaller "
        "--group or more memory.",
        format_bytes(bookkeeping_bytes));
  });
}

MemoryBudget divide_memory(Communicator& job, std::optional<int64_t> limit_bytes,
                           int64_t outside_bytes, const MemoryNeeds& needs,
                           std::string_view remedies) {
  const std::vector<RankMemory> all = from_all_ranks(
      job, RankMemory{needs, outside_bytes, resident_bytes(), available_memory_bytes()});
  const std::vector<int> neighbours = job.host_ranks();
  const auto count = static_cast<int64_t>(neighbours.size());
  int64_t resident = all[neighbours.front()].outside_bytes;
  int64_t to_come = 0;
  int64_t smallest_arenas = 0;
  for (const int rank : neighbours) {
    resident += all[rank].resident_bytes + all[rank].needs.written_bytes;
    to_come += all[rank].needs.fixed_bytes + kUnplannedBytes;
    smallest_arenas += all[rank].needs.smallest_arena_bytes;
  }
  // A limit above what is free would have the kernel kill the run.
  const int64_t percent = limit_bytes ? 97 : 85;
  const int64_t usable = resident + all[neighbours.front()].available_bytes / 100 * percent;
  const int64_t budget = std::min(limit_bytes.value_or(usable), usable);
  const int64_t needed = resident + to_come + smallest_arenas;
  const int64_t advised_mib =
      ceil_div(std::ranges::max(from_all_ranks(job, needed + count * kVariationBytes)), kMiB);
  refuse_together(job, [&] {
    if (needed <= budget) return;
    throw UserError(
        "{} is too little memory for this job. {} As it is, {}give at least --memory {}MiB.",
        format_bytes(budget), remedies, needed <= usable ? "" : "free some memory and ",
        advised_mib);
  });
  return {.host_bytes = budget,
          .host_fixed_bytes = resident + to_come,
          .arena_bytes = needs.smallest_arena_bytes + (budget - needed) / count};
}

int64_t device_arena_bytes(Communicator& job, const Device& device,
                           std::optional<int64_t> limit_bytes, int64_t smallest_bytes) {
  const int64_t reachable = device.used_bytes() + device.free_bytes();
  const int64_t budget = std::min(limit_bytes.value_or(reachable), reachable);
  const int64_t fixed = device.used_bytes() + kUnplannedDeviceBytes;
  const int64_t needed = fixed + smallest_bytes;
  const int64_t advised_mib =
      ceil_div(std::ranges::max(from_all_ranks(job, needed + kVariationBytes)), kMiB);
  refuse_together(job, [&] {
    if (needed <= budget) return;
    const int64_t foreign = needed <= reachable ? 0 : device.foreign_bytes();
    const std::string cause =
        fmt::format(" Other programs hold {} or more of the GPU: nvidia-smi lists them.",
                    format_bytes(foreign));
    throw UserError(
        "{} is too little device memory for this job.{} A smaller --seq-len or --micro-batch needs "
        "less. As it is, {}give at least --device-memory {}MiB.",
        format_bytes(budget), foreign > 0 ? cause : "",
        needed <= reachable ? "" : "free some of it and ", advised_mib);
  });
  return (budget - fixed) / kPageBytes * kPageBytes;
}

}  // namespace tiercel
