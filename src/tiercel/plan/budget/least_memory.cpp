#include "tiercel/plan/budget/least_memory.h"

#include <unistd.h>

#include <algorithm>

#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/comm/transport.h"
#include "tiercel/core/host.h"
#include "tiercel/core/ram_disk.h"
#include "tiercel/core/units.h"
#include "tiercel/data/batches.h"
#include "tiercel/model/families/model_config.h"
#include "tiercel/plan/budget/arena_budget.h"

namespace tiercel {
namespace {

// Allowances for what is not opened here. Each is at least what the real thing declares or holds.

/// The code that has yet to run, the tables of the weights' files and the rows' order.
constexpr int64_t kOpeningBytes = 8 * kMiB;
/// For each chunk of state: its parameter, and the programs that load and save it.
constexpr int64_t kOpeningBytesPerChunk = 2048;
constexpr int64_t kFolderPathBytes = 3 * kMiB;
constexpr int64_t kBucketPathBytes = 48 * kMiB;
/// A GPU's driver and libraries, once they have all been used.
constexpr int64_t kDriverBytes = 2560 * kMiB;

int64_t transfer_bytes(const JobOutline& outline) {
  return outline.ranks == 1 ? 0 : mpi_staging_bytes(outline.ranks, outline.host_ranks);
}

/// Asking the driver would load it.
bool may_use_gpu(DeviceChoice choice) {
  if (choice != DeviceChoice::automatic) return choice == DeviceChoice::cuda;
  return access("/dev/nvidiactl", F_OK) == 0 || access("/dev/dxg", F_OK) == 0;
}

}  // namespace

LeastMemory least_for(DeviceChoice device, const Resources& resources, const JobOutline& outline,
                      const MemoryDemand& demand, const std::filesystem::path& default_scratch) {
  std::vector<std::string> paths = resources.offload;
  if (paths.empty()) paths = {folder_on_disk(default_scratch / "")};
  const int threads = resources.threads.value_or(
      outline.host_ranks == 1 ? default_threads() : ceil_div(usable_cores(), outline.host_ranks));
  int64_t bytes = make_cpu_backend({threads})->workspace_bytes(demand.workload) +
                  transfer_bytes(outline) + kOpeningBytes +
                  kOpeningBytesPerChunk * std::ssize(demand.state);
  for (const std::string& path : paths) {
    bytes += path.starts_with("s3://") ? kBucketPathBytes : kFolderPathBytes;
  }
  // A device is a second tier to plan.
  if (may_use_gpu(device)) bytes += kDriverBytes + demand.fixed_bytes;
  const std::string path_in_ram = scratch_in_ram(paths);
  return {outline.host_ranks * demand.needs(bytes, 0, path_in_ram.empty()).least_bytes(),
          demand.remedies(path_in_ram)};
}

std::optional<int64_t> outlined_row_length(const std::filesystem::path& model,
                                           const RowOptions& rows, const JobOutline& outline,
                                           const std::filesystem::path& more_tokens) {
  if (!rows.tokens.empty() || rows.seq_len) return rows.seq_len;
  const int64_t limit = read_model_config(model).max_positions;
  return std::clamp(round_up(outline.longest_whole, kRowLengthMultiple),
                    default_row_length(more_tokens, limit), limit);
}

}  // namespace tiercel
