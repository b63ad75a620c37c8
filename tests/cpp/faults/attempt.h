#pragma once

#include <array>
#include <atomic>
#include <filesystem>

#include "faults/scenario.h"

namespace tiercel::testing {

/// What an attempt leaves for the test, however it ends.
struct Trail {
  FaultCounts counts;
  std::atomic<int64_t> first_step = -1;  ///< At which training started on the first rank.
  std::atomic<int64_t> last_step = 0;
  std::atomic<int64_t> saved_step = 0;
  std::atomic<int64_t> steps_after_signal = 0;
  /// The signal was seen, the rank stopped, the store refused the credentials, and so on.
  std::atomic<bool> event_took_effect = false;
  std::atomic<bool> saw_damage = false;
  std::atomic<bool> paused = false;      ///< It said that it waits for storage.
  std::atomic<bool> stopped = false;     ///< It returned with a checkpoint in place of the model.
  std::atomic<bool> lost_model = false;  ///< `out` went when the new model was in it already.
  std::atomic<bool> failed = false;
  std::array<char, 1000> error{};
};

/// Trains in a process of its own, and returns its wait status. That is 0 if the run returned,
/// and 1 for an error that Tiercel may give.
/// `root` is the job's folder, and `trail` lies in shared memory.
int attempt_run(const TrainOptions& options, const Scenario& scenario,
                const std::filesystem::path& root, Trail& trail, int64_t stop_after = -1);

}  // namespace tiercel::testing
