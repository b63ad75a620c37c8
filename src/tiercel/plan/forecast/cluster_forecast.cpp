#include "tiercel/plan/forecast/cluster_forecast.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "tiercel/backend/cuda/attention_plan.h"
#include "tiercel/core/units.h"
#include "tiercel/model/weights/file_memory.h"
#include "tiercel/plan/forecast/plan_record.h"
#include "tiercel/plan/forecast/run_report.h"
#include "tiercel/plan/planner_inputs.h"
#include "tiercel/plan/search/batching_choice.h"

namespace tiercel {
namespace {

// What a rank takes beside its arenas: Python and the engine, a GPU's driver and libraries, and
// their context and workspace on the GPU.
constexpr int64_t kProcessBytes = 128 * kMiB;
constexpr int64_t kDriverBytes = 2 * kGiB;
constexpr int64_t kContextBytes = 1536 * kMiB;
/// Without --memory, as on a real host.
constexpr int64_t kUsablePercent = 85;
constexpr int64_t kMostBookkeepingBytes = 2 * kGiB;
constexpr Effort kEffort{.descending = 180'000};
/// Each takes a second or two.
constexpr int kMostAttempts = 6;
constexpr int kMostRanks = 1 << 20;

/// A job on some ranks of a cluster, planned as far as it fits.
class Attempt {
 public:
  Attempt(const TrainOptions& options, const Cluster& cluster, int ranks)
      : options_(options),
        cluster_(cluster),
        settings_(resolve_settings(options, ranks)),
        steps_(size_up_data(options, settings_)),
        shape_(shape_of(settings_, cluster.gpu && options.device != DeviceChoice::cpu)),
        machine_(cluster.machine(ranks, settings_.precision)),
        neighbours_(cluster.ranks_on_a_node(ranks)),
        budget_bytes_(options.memory_bytes.value_or(cluster.memory_bytes / 100 * kUsablePercent)) {
    if (shape_.has_device) {
      room_.device_bytes = std::max<int64_t>(
          0, options.device_memory_bytes.value_or(cluster.gpu->memory_bytes) - kContextBytes);
    }
    fixed_bytes_ =
        kProcessBytes + (shape_.has_device ? kDriverBytes : 0) + file_memory_bytes(shape_.model);
    room_.host_bytes = std::max<int64_t>(0, budget_bytes_ / neighbours_ - fixed_bytes_);
    choose_layout();
    plan();
  }

  bool fits() const { return shortfall_.empty(); }
  /// What is too small, and what would do.
  const std::string& shortfall() const { return shortfall_; }
  /// On a node: the memory that could stand in for the storage that it lacks.
  int64_t memory_for_storage_bytes() const {
    return missing_bytes_ > 0 ? budget_bytes_ + missing_bytes_ * neighbours_ : 0;
  }
  /// Fewer nodes than this could not even hold the state.
  int64_t fewest_nodes() const {
    const double room = static_cast<double>(room_.device_bytes + room_.host_bytes) +
                        static_cast<double>(machine_.storage.capacity_bytes);
    return static_cast<int64_t>(static_cast<double>(state_bytes_) * shape_.grid.ranks() /
                                neighbours_ / std::max<double>(room, kGiB));
  }

  std::string json() const {
    const RunPlan report = this->report();
    const Outlook outlook =
        weigh_alternatives({shape_, pins_of(options_), room_, machine_, planned_.plan, grids_});
    return PlanRecord{report, shape_, planned_.plan, machine_, cluster_.name}.json(&outlook);
  }

 private:
  void choose_layout() {
    const Pins pins = pins_of(options_);
    if (options_.grid && !options_.experts) {
      shape_.model.experts_in_place = is_faster_in_place(shape_, room_, machine_, pins);
    }
    if (shape_.grid.ranks() > 1) grids_ = rank_grids(shape_, room_, machine_, pins);
    if (!options_.grid && !grids_.empty()) {
      shape_.grid = {grids_.front().shape};
      shape_.model.experts_in_place = grids_.front().experts_in_place;
    }
    if (!options_.chunk_bytes && shape_.has_device) {
      shape_.model.tile_values = fastest_tile_size(shape_, room_, machine_);
    }
    settings_.grid = shape_.grid.shape;
    settings_.model.experts_in_place = shape_.model.experts_in_place;
  }

  bool lacks_memory(const Planner& planner) {
    if (const int64_t smallest = planner.smallest_device_bytes(); smallest > room_.device_bytes) {
      shortfall_ =
          fmt::format("a GPU has too little memory. It would fit with --device-memory {}MiB",
                      ceil_div(smallest + kContextBytes, kMiB));
      return true;
    }
    if (const int64_t smallest = planner.smallest_host_bytes(room_.device_bytes);
        smallest > room_.host_bytes) {
      shortfall_ = fmt::format("a node has too little memory. It would fit with --memory {}MiB",
                               ceil_div((smallest + fixed_bytes_) * neighbours_, kMiB));
      return true;
    }
    return false;
  }

  void plan() {
    PaperJob paper(shape_);
    for (const Chunk& chunk : paper.job().state.chunks()) state_bytes_ += chunk.bytes;
    const Planner planner(paper.job(), pins_of(options_), paper.ports(), *alone_);
    require_room_to_plan(*alone_, kMostBookkeepingBytes, planner.bookkeeping_bytes());
    fixed_bytes_ += planner.bookkeeping_bytes();
    room_.host_bytes = budget_bytes_ / neighbours_ - fixed_bytes_;
    const Batching usual = planner.batching_by_size(room_);
    if (!planner.is_roomy(usual.micro_batch_rows, room_) && lacks_memory(planner)) return;
    const std::optional<Batching> resident = resident_batching(planner, usual, room_);
    const Batching batching =
        resident ? *resident : fastest_batching(planner, usual, room_, machine_);
    std::optional<Effort> effort;
    if (!resident && planner.spills(batching, room_)) effort = kEffort;
    // Its programs outlive the paper job, and are never run.
    Plan plan = planner.plan(batching, room_, machine_, effort);
    fixed_bytes_ += planner.extra_bookkeeping_bytes(batching);
    room_ = planner.room_for(batching, room_);
    planned_ = {
        std::move(plan), {budget_bytes_, fixed_bytes_ * neighbours_, room_.host_bytes}, room_};
    const int64_t stored = planned_.plan.schedules.host.total_storage_bytes();
    missing_bytes_ = stored - machine_.storage.capacity_bytes;
    if (missing_bytes_ <= 0) return;
    shortfall_ = fmt::format("a node has {} of storage. It would fit with {}GiB of storage on each",
                             format_bytes(machine_.storage.capacity_bytes * neighbours_),
                             ceil_div(stored * neighbours_, kGiB));
  }

  /// Every rank is taken to be like the first.
  RunPlan report() const {
    RunPlan report = report_ranks(*alone_, settings_, planned_, steps_);
    const int ranks = shape_.grid.ranks();
    report.device = shape_.has_device ? cluster_.gpu->name : "CPU";
    if (shape_.has_device) {
      report.attention = cuda::describe_gpu_attention(
          attention_workload(settings_), {cluster_.gpu->memory_bytes, cluster_.gpu->is_hopper()});
    }
    report.peak_memory_bytes += (neighbours_ - 1) * planned_.plan.schedules.arenas.host_bytes;
    report.run_write_bytes =
        static_cast<int64_t>(std::min(static_cast<double>(report.run_write_bytes) * ranks, 0x1p62));
    for (StatePlacement& state : report.placement) {
      for (int64_t* bytes : {&state.device_bytes, &state.memory_bytes, &state.storage_bytes}) {
        *bytes *= ranks;
      }
    }
    for (size_t i = 0; i < cluster_.paths.size() && report.run_write_bytes > 0; ++i) {
      report.paths.push_back({.name = cluster_.paths[i].name,
                              .share = machine_.storage.paths[i].mixed_bytes_per_second /
                                       machine_.storage.rates.mixed_bytes_per_second});
    }
    return report;
  }

  const TrainOptions& options_;
  const Cluster& cluster_;
  std::unique_ptr<Communicator> alone_ = make_single_process();
  Settings settings_;
  int64_t steps_;
  JobShape shape_;
  Machine machine_;
  int64_t neighbours_;
  int64_t budget_bytes_;     ///< Of a node.
  int64_t fixed_bytes_ = 0;  ///< Of a rank, like the next three.
  int64_t state_bytes_ = 0;
  int64_t missing_bytes_ = 0;
  Arenas room_;
  std::vector<CostedGrid> grids_;
  BudgetedPlan planned_;
  std::string shortfall_;
};

/// The least count from `first` on that fits, to within a few percent, or 0 if none was found.
int64_t least_that_fits(int64_t first, int64_t most, const std::function<bool(int64_t)>& fits) {
  int64_t too_few = first - 1;
  int64_t enough = 0;
  int64_t stride = 1 + first / 32;
  for (int attempt = 0; attempt < kMostAttempts && too_few < most; ++attempt, stride *= 2) {
    if (enough > 0 && enough - too_few <= 1 + first / 32) break;
    const int64_t count =
        enough > 0 ? std::midpoint(too_few, enough) : std::min(too_few + stride, most);
    (fits(count) ? enough : too_few) = count;
  }
  return enough;
}

[[noreturn]] void refuse(const TrainOptions& options, const Cluster& cluster, int ranks,
                         const Attempt& attempt) {
  const auto fits = [&](const TrainOptions& changed, int64_t count) {
    try {
      return Attempt(changed, cluster, static_cast<int>(count)).fits();
    } catch (const UserError&) {  // No grid suits so many ranks.
      return false;
    }
  };
  std::string remedies = attempt.shortfall();
  TrainOptions changed = options;
  if (const int64_t bytes = attempt.memory_for_storage_bytes(); bytes > 0) {
    const int64_t gibibytes = least_that_fits(ceil_div(bytes, kGiB), 1 << 30, [&](int64_t count) {
      changed.memory_bytes = count * kGiB;
      return fits(changed, ranks);
    });
    if (gibibytes > 0) remedies += fmt::format(", or with --memory {}GiB", gibibytes);
  }
  changed = options;
  changed.grid.reset();
  const int64_t per_node = cluster.ranks_per_node;
  const int64_t most_nodes = cluster.network_bytes_per_second > 0 ? kMostRanks / per_node : 1;
  const int64_t nodes =
      least_that_fits(std::max(ranks / per_node + 1, attempt.fewest_nodes()), most_nodes,
                      [&](int64_t count) { return fits(changed, count * per_node); });
  if (nodes > 0) remedies += fmt::format(", or with --ranks {}", nodes * per_node);
  throw UserError("this job does not fit on {} of {}: {}.",
                  ranks == 1 ? "one rank" : fmt::format("{} ranks", ranks), cluster.name, remedies);
}

}  // namespace

std::string forecast(const TrainOptions& options, const Cluster& cluster, int ranks) {
  if (ranks < 1 || ranks > kMostRanks) {
    throw UserError("--ranks cannot be {}. It must be from 1 to {}.", ranks, kMostRanks);
  }
  if (ranks > cluster.ranks_per_node && cluster.network_bytes_per_second == 0) {
    throw UserError(
        "{} is a single node, which cannot take --ranks {}. Give --cluster a file with `nodes` and "
        "`network_bandwidth`.",
        cluster.name, ranks);
  }
  if (options.device == DeviceChoice::cuda && !cluster.gpu) {
    throw UserError("--device cuda: {} has no GPU. Add `gpu` to its file.", cluster.name);
  }
  const Attempt attempt(options, cluster, ranks);
  if (!attempt.fits()) refuse(options, cluster, ranks, attempt);
  return attempt.json();
}

}  // namespace tiercel
