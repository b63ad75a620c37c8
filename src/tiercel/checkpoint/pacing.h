#pragma once

#include <optional>
#include <string>

#include "tiercel/core/stopwatch.h"
#include "tiercel/job/checkpoint_options.h"

namespace tiercel {

/// When a checkpoint is due, and when the deadline leaves no time for another step. Clocks differ,
/// so the ranks have to agree on its answers.
class SavePacing {
 public:
  explicit SavePacing(const CheckpointOptions& options);

  bool saves() const { return options_.every_steps != 0; }
  /// Whether the user asked for checkpoints, and did not just leave the default.
  bool is_chosen() const { return options_.every_steps || options_.every_seconds; }
  /// As in "every 30 minutes".
  std::string describe() const;
  /// How many the steps after `first` and up to `last` will write, that of `last` included.
  int64_t expected_saves(int64_t first, int64_t last, double step_seconds) const;

  /// Starts the clocks.
  void start();
  void step_ended();
  /// The time since `step_ended` was no part of a step.
  void pause_ended() { since_step_ = {}; }
  void save_began();
  /// Makes a checkpoint due now.
  void hasten() { is_hastened_ = true; }
  void expect_save_to_take(double seconds) { save_seconds_ = seconds; }

  bool is_due(int64_t step) const;
  bool is_late() const;
  /// Whether the deadline leaves time for just one more attempt at saving.
  bool is_too_late_to_wait() const;

 private:
  double interval_seconds() const;
  double seconds_left() const;

  CheckpointOptions options_;
  Stopwatch since_save_;
  Stopwatch since_step_;
  double longest_step_seconds_ = 0;
  double save_seconds_ = 0;
  double exit_seconds_ = 0;
  bool is_hastened_ = false;
};

}  // namespace tiercel
