#include "tiercel/checkpoint/pacing.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <utility>

namespace tiercel {
namespace {

/// For removing scratch and ending the processes: a share of the time, within bounds.
constexpr double kExitShare = 0.02;
constexpr double kLeastExitSeconds = 2;
constexpr double kMostExitSeconds = 120;

}  // namespace

SavePacing::SavePacing(const CheckpointOptions& options)
    : options_(options),
      exit_seconds_(std::clamp(kExitShare * seconds_left(), kLeastExitSeconds, kMostExitSeconds)) {}

double SavePacing::interval_seconds() const {
  return options_.every_seconds.value_or(kDefaultSaveIntervalSeconds);
}

double SavePacing::seconds_left() const {
  if (!options_.deadline) return std::numeric_limits<double>::infinity();
  return std::chrono::duration<double>(*options_.deadline - std::chrono::system_clock::now())
      .count();
}

std::string SavePacing::describe() const {
  if (options_.every_steps == 1) return "every step";
  if (options_.every_steps) return fmt::format("every {} steps", *options_.every_steps);
  const double seconds = interval_seconds();
  return seconds < 120 ? fmt::format("every {:g} s", seconds)
                       : fmt::format("every {:.0f} minutes", seconds / 60);
}

int64_t SavePacing::expected_saves(int64_t first, int64_t last, double step_seconds) const {
  if (!saves() || first == last) return 0;
  if (const auto every = options_.every_steps) return (last - 1) / *every - first / *every + 1;
  const auto steps = static_cast<double>(last - first);
  const auto timed =
      static_cast<int64_t>(std::min(steps - 1, steps * step_seconds / interval_seconds()));
  const bool is_cut_short = steps * step_seconds > seconds_left();
  return timed + (timed > 0 || first > 0 || is_chosen() || is_cut_short ? 1 : 0);
}

void SavePacing::start() { since_save_ = since_step_ = {}; }

void SavePacing::step_ended() {
  longest_step_seconds_ = std::max(longest_step_seconds_, std::exchange(since_step_, {}).seconds());
}

void SavePacing::save_began() {
  since_save_ = {};
  is_hastened_ = false;
}

bool SavePacing::is_due(int64_t step) const {
  if (is_hastened_) return true;
  if (const auto every = options_.every_steps) return *every > 0 && step % *every == 0;
  return since_save_.seconds() >= interval_seconds();
}

bool SavePacing::is_late() const {
  // Going on may take a step that streams a checkpoint, then its update, which takes less than a
  // step, and then the last checkpoint, with the model if the run ends there.
  return seconds_left() < 2 * longest_step_seconds_ + 3 * save_seconds_ + exit_seconds_;
}

bool SavePacing::is_too_late_to_wait() const {
  return seconds_left() < longest_step_seconds_ + 2 * save_seconds_ + exit_seconds_;
}

}  // namespace tiercel
