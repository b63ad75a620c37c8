#include "tiercel/plan/search/step_sketch.h"

#include <algorithm>
#include <array>
#include <deque>
#include <limits>
#include <memory>
#include <vector>

#include "tiercel/core/pages.h"
#include "tiercel/machine/simulator.h"
#include "tiercel/model/layer_kinds.h"
#include "tiercel/model/tensors.h"
#include "tiercel/plan/search/batching_choice.h"

namespace tiercel {
namespace {

/// The part of a transfer's time that shows even when there is computation to hide it under.
constexpr double kExposedShare = 0.1;
/// The rest of an arena that spills holds the work at hand and what is in transit.
constexpr double kRetainedShare = 0.8;
constexpr int64_t kSketchedGroupFactor = 4;
constexpr double kNever = std::numeric_limits<double>::infinity();
/// Of a layer's experts, on a grid: the weights of this layer and the next, and the gradients of
/// this one and the last, with the scratch of their reductions. The fp32 sums come on top.
constexpr int64_t kWeightsInTransit = 2;
constexpr int64_t kGradientsInTransit = 4;

using SharedProgram = std::shared_ptr<const Program>;

double optimizer_bytes(const SharedProgram& step) {
  int64_t bytes = 0;
  for (const Chunk& chunk : step->chunks()) {
    if (chunk.kind == ChunkKind::optimizer) bytes += chunk.bytes;
  }
  return static_cast<double>(bytes);
}

/// Gives every chunk an address of its own, for all time.
Placement in_endless_memory(const Program& program) {
  Placement placement;
  const Range always{0, std::ssize(program.operations())};
  for (ChunkId id = 0; id < std::ssize(program.chunks()); ++id) {
    placement.stays.push_back({.chunk = id, .time = always, .offset = placement.arena_bytes});
    placement.arena_bytes += round_up(program.chunks()[id].bytes, kPageBytes);
  }
  return placement;
}

/// One layer of a kind, and two in a row. The difference is what each such layer adds to a step.
struct LayerSample {
  LayerSample(const JobShape& shape, const std::vector<int>& layers)
      : one(shape.with_layers(std::array{layers.front()})),
        two(shape.with_layers(std::array{layers.front(), layers.front()})),
        count(static_cast<double>(layers.size())) {}

  PaperJob one;
  PaperJob two;
  double count;
};

std::vector<TensorSpec> stacks_in(const ModelConfig& model, int layer) {
  std::vector<TensorSpec> tensors = tensors_of_layer(model, layer);
  std::erase_if(tensors, [](const TensorSpec& tensor) { return tensor.experts == 0; });
  return tensors;
}

/// A layer of experts is so large that this alone can rule a grid out.
double experts_in_transit_bytes(const JobShape& shape, int layer) {
  if (shape.grid.size(Axis::z) == 1) return 0;
  const int64_t size = size_of(shape.precision);
  const int64_t for_gradients = kGradientsInTransit * size + size_of(DType::f32);
  const bool in_place = shape.model.experts_in_place;
  const int64_t bytes_a_value =
      (in_place ? 0 : kWeightsInTransit * size) + (shape.model.frozen ? 0 : for_gradients);
  return static_cast<double>(value_count(stacks_in(shape.model, layer)) * bytes_a_value) /
         shape.grid.stride(in_place ? Axis::d : Axis::z);
}

/// Extends the programs of one and two layers of each kind to a whole step.
class StepSketcher {
 public:
  StepSketcher(const JobShape& shape, const Arenas& arenas, const Machine& machine,
               int64_t rows_at_once)
      : shape_(shape), arenas_(arenas), machine_(machine) {
    for (const std::vector<int>& layers : layers_by_kind(shape.model)) {
      samples_.emplace_back(shape, layers);
      double bytes = experts_in_transit_bytes(shape, layers.front());
      if (pools_ && !stacks_in(shape.model, layers.front()).empty()) {
        bytes += pooled_rows_bytes(shape, rows_at_once);
      }
      transit_bytes_ = std::max(transit_bytes_, bytes);
      crowded_seconds_ += samples_.back().count * seconds_if_crowded(bytes);
    }
  }

  struct Result {
    double seconds = 0;
    bool spills = false;  ///< With everything kept.
  };

  /// The best of ever leaner recipes, for groups of up to so many rows. Its seconds are infinite
  /// if spilling alone would take as long as `to_beat`.
  Result in_groups_of(int64_t rows, double to_beat) {
    // Two micro-batches cost about what many do, and make a far shorter program.
    const bool splits = rows * shape_.row_length > tokens_at_once_;
    Recipe recipe{.micro_batch_rows = splits ? ceil_div(rows, 2) : rows, .group = splits ? 2 : 1};
    std::vector<Draft> drafts{draft_of(recipe)};
    const auto spills = [&] { return drafts.back().spilling_seconds > 0; };
    Result best{kNever, spills()};
    recipe.regathered_layers = 2;
    if (spills() && shape_.grid.size(Axis::z) > 1) drafts.push_back(draft_of(recipe));
    if (spills() && pools_) {
      // This keeps none of the pooled rows, which are most of the activations.
      recipe.keep = Keep::projections;
      drafts.back() = draft_of(recipe);
    }
    recipe.recomputed_layers = 2;
    recipe.keep_logits = false;
    if (spills()) drafts.push_back(draft_of(recipe));
    // The leanest goes first, since the others then often need no simulation.
    for (; !drafts.empty(); drafts.pop_back()) {
      if (drafts.back().spilling_seconds >= std::min(best.seconds, to_beat)) continue;
      best.seconds = std::min(best.seconds, seconds_of(drafts.back()));
    }
    return best;
  }

 private:
  struct Draft {
    std::vector<std::array<SharedProgram, 2>> steps;  ///< Of each sample: one layer, and two.
    bool recomputes = false;
    double groups = 1;
    double spilling_seconds = 0;
  };

  /// What a layer needs beyond the fastest tier leaves it and comes back, and nothing hides that.
  double seconds_if_crowded(double layer_bytes) const {
    const auto room =
        static_cast<double>(shape_.has_device ? arenas_.device_bytes : arenas_.host_bytes);
    return 2 * std::max(0.0, layer_bytes - kRetainedShare * room) /
           (shape_.has_device ? machine_.copied_bytes_per_second
                              : machine_.storage.rates.mixed_bytes_per_second);
  }

  /// What `measure` would give for the step of all layers.
  template <typename Measure>
  double extended(const Draft& draft, Measure measure) const {
    double whole = 0;
    for (size_t kind = 0; kind < samples_.size(); ++kind) {
      const auto one = static_cast<double>(measure(draft.steps[kind][0]));
      const auto two = static_cast<double>(measure(draft.steps[kind][1]));
      // The first kind's single layer also brings the embedding and the head.
      whole += kind == 0 ? one + (samples_[kind].count - 1) * (two - one)
                         : samples_[kind].count * (two - one);
    }
    return whole;
  }

  Draft draft_of(const Recipe& recipe) {
    Draft draft{.recomputes = recipe.recomputed_layers > 0};
    for (LayerSample& sample : samples_) {
      draft.steps.push_back({std::make_shared<Program>(sample.one.step(recipe)),
                             std::make_shared<Program>(sample.two.step(recipe))});
    }
    draft.groups = static_cast<double>(draft.steps[0][0]->groups());
    draft.spilling_seconds = spilling_seconds(draft);
    return draft;
  }

  double spilling_seconds(const Draft& draft) const {
    const double kept =
        extended(draft, [](const SharedProgram& step) { return held_bytes(*step); });
    // Only a step's first group needs these.
    const double for_update = extended(draft, optimizer_bytes);
    const auto bytes_moved = [&](int64_t room_bytes) {
      const auto room = static_cast<double>(room_bytes);
      const double held = kept + transit_bytes_;
      if (held <= room) return 0.0;
      const double excess = held - kRetainedShare * room;
      return 2 * (excess + (draft.groups - 1) * std::max(0.0, excess - for_update));
    };
    return std::max(shape_.has_device
                        ? bytes_moved(arenas_.device_bytes) / machine_.copied_bytes_per_second
                        : 0,
                    bytes_moved(arenas_.device_bytes + arenas_.host_bytes) /
                        machine_.storage.rates.mixed_bytes_per_second);
  }

  double seconds_of(const Draft& draft) const {
    const double whole = extended(draft, [&](const SharedProgram& step) {
      return seconds_in_endless_memory(step, machine_);
    });
    // Half of the bytes move in the forward pass, which has a third of the arithmetic or less.
    const double forward = whole / (draft.recomputes ? 4 : 3);
    const bool takes_census = draft.groups > 1 && shape_.model.router_loss > 0;
    return std::max(forward, draft.spilling_seconds / 2) +
           std::max(whole - forward, draft.spilling_seconds / 2) +
           kExposedShare * draft.spilling_seconds + draft.groups * crowded_seconds_ +
           (takes_census ? forward : 0);
  }

  const JobShape& shape_;
  const Arenas& arenas_;
  const Machine& machine_;
  bool pools_ = keeps_experts_in_place(shape_.model, shape_.grid);
  int64_t tokens_at_once_ = micro_batch_tokens(shape_);
  std::deque<LayerSample> samples_;
  double transit_bytes_ = 0;
  double crowded_seconds_ = 0;  ///< Of a group.
};

}  // namespace

double seconds_in_endless_memory(const std::shared_ptr<const Program>& step,
                                 const Machine& machine) {
  const Placement placement = in_endless_memory(*step);
  return simulate(make_step_schedules(step, placement, placement), machine).seconds;
}

double pooled_rows_bytes(const JobShape& shape, int64_t rows) {
  const Grid& grid = shape.grid;
  const int64_t hidden = shape.model.hidden;
  int64_t for_a_token = 0;
  for (const std::vector<int>& layers : layers_by_kind(shape.model)) {
    const std::vector<TensorSpec> stacks = stacks_in(shape.model, layers.front());
    if (stacks.empty()) continue;
    // A row and its gradient, and the three vectors inside its expert.
    const int64_t inner = value_count(stacks) / stacks.front().experts / hidden;
    const int64_t for_a_row = 2 * hidden / grid.size(Axis::y) + inner / grid.size(Axis::x);
    for_a_token = std::max(for_a_token, stacks.front().chosen_experts * for_a_row);
  }
  return static_cast<double>(for_a_token * size_of(shape.precision) * grid.size(Axis::z)) *
         static_cast<double>(rows * shape.row_length);
}

double sketch_seconds(const JobShape& shape, const Arenas& arenas, const Machine& machine,
                      const Pins& pins) {
  const int64_t rows = shape.grid.batch_share(shape.batch_rows).size();
  const int64_t rows_at_once = pins.micro_batch_rows.value_or(
      std::max<int64_t>(1, micro_batch_tokens(shape) / shape.row_length));
  const int64_t most_rows =
      std::min(rows, rows_at_once * pins.group.value_or(kLargestPlannedGroup));
  StepSketcher sketcher(shape, arenas, machine, std::min(rows, rows_at_once));
  const StepSketcher::Result largest = sketcher.in_groups_of(most_rows, kNever);
  if (pins.group || !largest.spills) return largest.seconds;
  double best = kNever;
  for (int64_t group_rows = rows_at_once; group_rows < most_rows;
       group_rows *= kSketchedGroupFactor) {
    const double seconds =
        sketcher.in_groups_of(group_rows, std::min(best, largest.seconds)).seconds;
    if (seconds > best) break;
    best = seconds;
  }
  return std::min(best, largest.seconds);
}

}  // namespace tiercel
