#include "tiercel/plan/search/estimate.h"

#include <algorithm>
#include <cmath>

#include "tiercel/comm/agreement.h"

namespace tiercel {
namespace {

constexpr int64_t kMiniatureOperations = 3000;
constexpr int64_t kFewestIdsPerRank = 64;

int64_t times(double factor, int64_t count) {
  return static_cast<int64_t>(std::min(factor * static_cast<double>(count), 0x1p62));
}

int64_t active_values_in(const TensorSpec& tensor) {
  const int64_t values = tensor.shape.rows * tensor.shape.cols;
  return tensor.experts > 0 ? values / tensor.experts * tensor.chosen_experts : values;
}

/// Memory and traffic follow all of them, and arithmetic the active ones.
struct ValuesInLayers {
  double all = 0;
  double active = 0;

  explicit ValuesInLayers(const ModelConfig& model) {
    for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
      for (const TensorSpec& tensor : tensors_of_layer(model, layer)) {
        all += static_cast<double>(tensor.shape.rows * tensor.shape.cols);
        active += static_cast<double>(active_values_in(tensor));
      }
    }
  }
};

/// The memory of one tier in a miniature. The work at hand takes as much as in the whole job, so
/// only what lies beyond that shrinks.
struct Shrinker {
  double ratio = 1;
  int64_t working_bytes = 0;

  int64_t shrunk(int64_t bytes) const {
    return bytes <= working_bytes ? bytes : working_bytes + times(ratio, bytes - working_bytes);
  }
  /// A window that is too narrow for a chunk or two would hide nothing.
  void apply(int64_t& arena_bytes, int64_t& window_bytes) const {
    const int64_t retained_bytes = shrunk(arena_bytes - 2 * window_bytes);
    window_bytes = std::max(times(ratio, window_bytes), std::min(window_bytes, working_bytes / 4));
    arena_bytes = retained_bytes + 2 * window_bytes;
  }
};

}  // namespace

int64_t miniature_layers(int64_t layers, int64_t step_operations) {
  if (step_operations <= kMiniatureOperations) return layers;
  // In fours, since the search turns quarters of the layers.
  const int64_t fewest = layers > 64 ? 8 : 4;
  return std::min(layers,
                  std::max(fewest, layers * kMiniatureOperations / step_operations / 4 * 4));
}

Found estimate(const JobShape& shape, const Pins& pins, const Arenas& arenas,
               const Machine& machine, const EstimateOptions& options, Communicator& ranks) {
  JobShape small = shape.with_fewer_layers(options.layers);
  const ValuesInLayers in_small(small.model);
  const ValuesInLayers in_whole(shape.model);
  const double ratio = in_small.all / in_whole.all;
  const double active_ratio = in_small.active / in_whole.active;
  const int64_t vocabulary = shape.model.vocabulary;
  small.model.vocabulary = std::min(
      vocabulary,
      std::max(times(active_ratio, vocabulary), kFewestIdsPerRank * shape.grid.size(Axis::x)));
  PaperJob paper(small);
  const Planner planner(paper.job(), pins, paper.ports(), ranks);
  const Arenas smallest = shape.has_device ? planner.smallest_arenas() : Arenas{};
  if (on_any_rank(ranks, smallest.device_bytes > arenas.device_bytes)) return {};
  const int64_t smallest_host = smallest.host_bytes;
  Machine small_machine = machine;
  small_machine.storage.capacity_bytes = times(ratio, machine.storage.capacity_bytes);

  const auto cost = [&](const RecipePlacer& placer, const Setting& setting) {
    Arenas room = arenas;
    Windows windows = SearchSpace::windows(setting, arenas);
    // Packing leaves gaps.
    const int64_t working_bytes = placer.working_set_bytes() / 8 * 9;
    Shrinker{ratio, working_bytes}.apply(room.device_bytes, windows.device_bytes);
    // Under a device, the host's memory holds little but what waits.
    Shrinker{ratio, shape.has_device ? smallest_host / 2 : working_bytes}.apply(room.host_bytes,
                                                                                windows.host_bytes);
    room.host_bytes = std::max(room.host_bytes, std::min(arenas.host_bytes, smallest_host));
    return step_cost(placer, room, windows, small_machine);
  };
  const SearchSpace space(paper.job(), pins, planner.batching_by_size(arenas));
  Found found =
      search({space, std::bind_front(&Planner::programs, &planner), cost, small_machine, ranks},
             options.start ? space.nearest(*options.start) : space.prefetching(), options.effort);
  StepCost& whole = found.cost;
  const double correction = whole.busy_seconds / active_ratio - whole.busy_seconds / ratio;
  whole.seconds = whole.seconds / ratio + correction;
  whole.weighted_seconds = whole.weighted_seconds / ratio + correction;
  whole.busy_seconds /= active_ratio;
  whole.written_bytes = times(1 / ratio, whole.written_bytes);
  return found;
}

}  // namespace tiercel
