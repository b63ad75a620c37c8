#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace tiercel {

inline constexpr double kDefaultSaveIntervalSeconds = 30 * 60;

/// When a run saves its whole state, and whether it continues an earlier one.
struct CheckpointOptions {
  /// 0 writes no checkpoint at all. With neither of the two, the default interval holds.
  std::optional<int64_t> every_steps;
  std::optional<double> every_seconds;
  int64_t keep = 2;

  /// Continues from the newest whole checkpoint in `out`, if there is one.
  bool resume = false;
  /// Continues from this one instead: the step of a checkpoint in `out`, or any one's folder.
  std::string resume_from;
  /// Lets a resumed run have another length and other settings of the optimizer.
  bool allow_changes = false;
  /// Says that `threads` is just what the rank has room for, so a checkpoint's count comes first.
  bool threads_are_default = false;

  /// The run saves and stops in time to have ended by then, unless it has no checkpoints.
  std::optional<std::chrono::system_clock::time_point> deadline;

  /// A resumed run takes each field of TrainOptions that is unset or has its default value from the
  /// run that it continues, but for paths and the machine. Without this, all count as given.
  bool take_stored_options = true;
  /// Options of the program that calls the engine, such as how it read the data. Checkpoints and
  /// the finished run's record keep them, so they must hold no path and no secret.
  std::map<std::string, std::string> caller_options;
  /// Says that the run began under other rules for reading data, so that `allow_changes` also
  /// accepts other tokens.
  bool rereads_data = false;
};

}  // namespace tiercel
