#include "tiercel/plan/search/step_sketch.h"

#include <algorithm>
#include <array>
#include <deque>
#include <limits>
#include <vector>

#include "tiercel/core/pages.h"
#include "tiercel/machine/simulator.h"
#include "tiercel/model/layer_kinds.h"
#include "tiercel/plan/search/batching_choice.h"

namespace tiercel {
namespace {

/// The part of a transfer's time that shows even when there is computation to hide it under.
constexpr double kExposedShare = 0.1;
/// The rest of an arena that spills holds the work at hand and what is in transit.
constexpr double kRetainedShare = 0.8;
constexpr int64_t kSketchedGroupFactor = 4;

struct Sketch {
  double seconds = 0;
  double held_bytes = 0;
  double optimizer_bytes = 0;  ///< Of those. Only a step's first group needs them.
};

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

Sketch sketch(PaperJob& paper, const Recipe& recipe, const Machine& machine) {
  const auto step = std::make_shared<Program>(paper.step(recipe));
  Sketch result{seconds_in_endless_memory(step, machine), static_cast<double>(held_bytes(*step))};
  for (const Chunk& chunk : step->chunks()) {
    if (chunk.kind == ChunkKind::optimizer)
      result.optimizer_bytes += static_cast<double>(chunk.bytes);
  }
  return result;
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

/// Extends the programs of one and two layers of each kind to a whole step.
class StepSketcher {
 public:
  StepSketcher(const JobShape& shape, const Arenas& arenas, const Machine& machine)
      : shape_(shape), arenas_(arenas), machine_(machine) {
    for (const std::vector<int>& layers : layers_by_kind(shape.model)) {
      samples_.emplace_back(shape, layers);
    }
  }

  struct Result {
    double seconds = 0;
    bool spills = false;  ///< With everything kept.
  };

  /// The best of ever leaner recipes, for groups of up to so many rows.
  Result in_groups_of(int64_t rows) {
    // Two micro-batches cost about what many do, and make a far shorter program.
    const bool splits = rows * shape_.row_length > micro_batch_tokens(shape_.has_device);
    Recipe recipe{.micro_batch_rows = splits ? ceil_div(rows, 2) : rows, .group = splits ? 2 : 1};
    Result best = sketched(recipe);
    const auto still_spills = [&] {
      const Result leaner = sketched(recipe);
      best.seconds = std::min(best.seconds, leaner.seconds);
      return leaner.spills;
    };
    if (!best.spills) return best;
    recipe.regathered_layers = 2;
    if (shape_.grid.size(Axis::z) > 1 && !still_spills()) return best;
    recipe.recomputed_layers = 2;
    recipe.keep_logits = false;
    still_spills();
    return best;
  }

 private:
  Sketch extended(const Recipe& recipe) {
    Sketch whole;
    for (LayerSample& sample : samples_) {
      const Sketch one = sketch(sample.one, recipe, machine_);
      const Sketch two = sketch(sample.two, recipe, machine_);
      // The first kind's single layer also brings the embedding and the head.
      const bool is_first = &sample == &samples_.front();
      if (is_first) whole = one;
      for (const auto part : {&Sketch::seconds, &Sketch::held_bytes, &Sketch::optimizer_bytes}) {
        whole.*part += (sample.count - (is_first ? 1 : 0)) * (two.*part - one.*part);
      }
    }
    return whole;
  }

  Result sketched(const Recipe& recipe) {
    const Sketch whole = extended(recipe);
    const auto later_groups =
        static_cast<double>(samples_.front().one.job().layout(recipe.batching()).groups - 1);
    const auto bytes_moved = [&](int64_t room_bytes) {
      const double held = whole.held_bytes;
      const auto room = static_cast<double>(room_bytes);
      if (held <= room) return 0.0;
      const double excess = held - kRetainedShare * room;
      return 2 * (excess + later_groups * std::max(0.0, excess - whole.optimizer_bytes));
    };
    const double spilling = std::max(
        shape_.has_device ? bytes_moved(arenas_.device_bytes) / machine_.copied_bytes_per_second
                          : 0,
        bytes_moved(arenas_.device_bytes + arenas_.host_bytes) /
            machine_.storage.rates.mixed_bytes_per_second);
    // Half of the bytes move in the forward pass, which has a third of the arithmetic or less.
    const double seconds = whole.seconds;
    const double forward = seconds / (recipe.recomputed_layers > 0 ? 4 : 3);
    return {std::max(forward, spilling / 2) + std::max(seconds - forward, spilling / 2) +
                kExposedShare * spilling,
            spilling > 0};
  }

  const JobShape& shape_;
  const Arenas& arenas_;
  const Machine& machine_;
  std::deque<LayerSample> samples_;
};

}  // namespace

double seconds_in_endless_memory(const std::shared_ptr<const Program>& step,
                                 const Machine& machine) {
  const Placement placement = in_endless_memory(*step);
  return simulate(make_step_schedules(step, placement, placement), machine).seconds;
}

double sketch_seconds(const JobShape& shape, const Arenas& arenas, const Machine& machine,
                      const Pins& pins) {
  StepSketcher sketcher(shape, arenas, machine);
  const int64_t rows = shape.grid.batch_share(shape.batch_rows).size();
  const int64_t rows_at_once = pins.micro_batch_rows.value_or(
      std::max<int64_t>(1, micro_batch_tokens(shape.has_device) / shape.row_length));
  const int64_t most_rows =
      std::min(rows, rows_at_once * pins.group.value_or(kLargestPlannedGroup));
  const StepSketcher::Result largest = sketcher.in_groups_of(most_rows);
  if (pins.group || !largest.spills) return largest.seconds;
  double best = std::numeric_limits<double>::infinity();
  for (int64_t group_rows = rows_at_once; group_rows < most_rows;
       group_rows *= kSketchedGroupFactor) {
    const double seconds = sketcher.in_groups_of(group_rows).seconds;
    if (seconds >= best) break;
    best = seconds;
  }
  return std::min(best, largest.seconds);
}

}  // namespace tiercel
