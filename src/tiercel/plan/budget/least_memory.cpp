#include "tiercel/plan/budget/least_memory.h"

#include <unistd.h>

#include <algorithm>

#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/core/host.h"
#include "tiercel/core/ram_disk.h"
#include "tiercel/core/units.h"
#include "tiercel/job/run_defaults.h"
#include "tiercel/plan/budget/budgeted_plan.h"
#include "tiercel/plan/forecast/forecast.h"
#include "tiercel/plan/forecast/layout_choice.h"
#include "tiercel/plan/search/layout_search.h"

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
/// More ranks have too many grids to try, and take the usual one.
constexpr int kMostRanksOfAnyGrid = 16;

int64_t transfer_bytes(const JobOutline& outline) {
  if (outline.ranks == 1) return 0;
  return (2 + 2 * std::min(outline.host_ranks, 16) + (outline.host_ranks < outline.ranks ? 8 : 0)) *
         kMiB;
}

/// Asking the driver would load it.
bool may_use_gpu(DeviceChoice choice) {
  if (choice != DeviceChoice::automatic) return choice == DeviceChoice::cuda;
  return access("/dev/nvidiactl", F_OK) == 0 || access("/dev/dxg", F_OK) == 0;
}

/// Held-out data with more rows than any pass takes.
class EndlessRows final : public Batches {
 public:
  int64_t steps() const override { return int64_t{1} << 40; }
  TokenCounts count(int64_t /*step*/) const override { return {}; }
  void fill(int64_t /*step*/, Range /*rows*/, const RowBuffers& /*buffers*/) const override {}
  uint64_t fingerprint() const override { return 0; }
};

}  // namespace

LeastMemory least_for(const TrainOptions& options, const JobOutline& outline,
                      const MemoryDemand& demand, const std::filesystem::path& default_scratch) {
  std::vector<std::string> paths = options.offload;
  if (paths.empty()) paths = {folder_on_disk(default_scratch / "")};
  const int threads = options.threads.value_or(
      outline.host_ranks == 1 ? default_threads() : ceil_div(usable_cores(), outline.host_ranks));
  int64_t bytes = make_cpu_backend({threads})->workspace_bytes(demand.workload) +
                  transfer_bytes(outline) + kOpeningBytes +
                  kOpeningBytesPerChunk * std::ssize(demand.state);
  for (const std::string& path : paths) {
    bytes += path.starts_with("s3://") ? kBucketPathBytes : kFolderPathBytes;
  }
  // A device is a second tier to plan.
  if (may_use_gpu(options.device)) bytes += kDriverBytes + demand.fixed_bytes;
  const std::string path_in_ram = scratch_in_ram(paths);
  return {outline.host_ranks * demand.needs(bytes, 0, path_in_ram.empty()).least_bytes(),
          demand.remedies(path_in_ram)};
}

TrainOptions with_outlined_rows(TrainOptions options, const JobOutline& outline) {
  if (!options.tokens.empty() || options.seq_len) return options;
  const int64_t limit = read_model_config(options.model).max_positions;
  options.seq_len = std::clamp(round_up(outline.longest_whole, kRowLengthMultiple),
                               default_row_length(options.eval_tokens, limit), limit);
  return options;
}

LeastMemory least_for_training(const TrainOptions& given, const JobOutline& outline) {
  TrainOptions options = with_outlined_rows(given, outline);
  if (options.tokens.empty() && !options.batch_size) {
    const int64_t length = options.seq_len.value();
    options.batch_size = default_batch_rows(
        {.examples = outline.examples, .tokens = outline.examples * length}, length);
  }
  Settings settings = resolve_settings(options, outline.ranks);
  std::optional<int64_t> steps = options.steps;
  if (!options.tokens.empty()) steps = size_up_data(options, settings);
  std::vector<GridShape> grids{settings.grid};
  if (!options.grid && outline.ranks > 1 && outline.ranks <= kMostRanksOfAnyGrid) {
    std::ranges::copy(possible_grids(shape_of(settings, false)), std::back_inserter(grids));
  }
  const auto cpu = make_cpu_backend({1});
  const auto store = open_chunk_store({});
  const auto alone = make_single_process();
  const EndlessRows held_out;
  // Until the data is tokenized, any of it may turn out to be held out.
  const bool evaluates =
      options.tokens.empty() || !options.eval_tokens.empty() || settings.batches.holdout > 0;
  LeastMemory least;
  for (const GridShape& grid : grids) {
    settings.grid = grid;
    const RankTrainer trainer(settings, {*cpu, nullptr, *store, *alone}, pins_of(options),
                              evaluates ? &held_out : nullptr);
    require_room_to_plan(*alone, options.memory_bytes, trainer.planner().bookkeeping_bytes());
    MemoryDemand demand = demand_of_training(options, trainer, steps);
    // Only the first rank saves the model.
    const int64_t once = model_in_ram(options, settings.model).bytes;
    const int64_t written = (demand.files.written_bytes - once) * outline.host_ranks;
    demand.files.bytes -= once;
    demand.files.written_bytes = 0;
    LeastMemory own = least_for(options, outline, demand, options.out / "scratch");
    own.bytes += once;
    own.written_bytes = written;
    if (own.bytes > least.bytes) least = std::move(own);
  }
  return least;
}

LeastMemory least_for_merging(const TrainOptions& options) {
  RamFiles files = model_in_ram(options, read_model_config(options.model));
  return {files.bytes, std::move(files.remedy)};
}

}  // namespace tiercel
