#pragma once

#include <array>
#include <optional>
#include <vector>

#include "tiercel/passes/step_program.h"
#include "tiercel/schedule/recipe_placer.h"

namespace tiercel {

/// Choices that are taken from the planner.
struct Pins {
  std::optional<int64_t> micro_batch_rows;
  std::optional<int64_t> group;
  std::optional<bool> recompute;
  std::optional<bool> experts_in_place;
  bool gathers_twice = false;   ///< As ZeRO-3 does: nothing gathered is kept for the backward pass.
  bool offloads_state = false;  ///< As ZeRO-Infinity does: all state has its home on storage.

  /// With the pinned group, or else the smallest that holds `group_rows`.
  Batching batching(int64_t rows_at_once, int64_t group_rows) const {
    return {rows_at_once, group.value_or(ceil_div(group_rows, rows_at_once))};
  }
  Pins pinned_to(const Batching& batching) const {
    Pins pins = *this;
    pins.micro_batch_rows = batching.micro_batch_rows;
    pins.group = batching.group;
    return pins;
  }
};

/// The choices that leave every bit of the result as it is. Each has a few levels.
enum Knob : uint8_t {
  kHostWindow,  ///< How far reads run ahead and writes behind: none, or a rising part of the arena.
  kSaving,
  kDeviceWindow,
  kRecomputedQuarters,  ///< From here on, a knob changes the program and not just its placement.
  kHostUpdateQuarters,
  kRegatheredQuarters,
  kKeepsProjections,
  kRecomputesLogits,
  kForgoesOverlap,
  kKnobCount
};

/// A level for each knob.
using Setting = std::array<int, kKnobCount>;

/// The settings that a job and its pins leave open. None is lossy.
class SearchSpace {
 public:
  SearchSpace(const TrainingJob& job, const Pins& pins, const Batching& batching);

  const std::vector<int>& levels(size_t knob) const { return levels_.at(knob); }
  /// The best while nothing has to spill.
  Setting fastest() const;
  /// A good guess when something has to.
  Setting prefetching() const;
  /// Another, for when a great deal has to: it keeps the least for the backward pass.
  Setting frugal() const;
  /// This fits the smallest arenas.
  Setting leanest() const;
  /// `setting`, but for the levels that this space lacks.
  Setting nearest(const Setting& setting) const;
  /// The settings of one recipe follow each other.
  std::vector<Setting> all() const;

  Recipe recipe(const Setting& setting) const;
  static Windows windows(const Setting& setting, const Arenas& arenas);

 private:
  int64_t layers_;
  Batching batching_;
  std::array<std::vector<int>, kKnobCount> levels_;
};

}  // namespace tiercel
