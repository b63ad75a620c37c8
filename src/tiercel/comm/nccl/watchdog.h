#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "tiercel/comm/nccl/links.h"
#include "tiercel/core/stopwatch.h"

namespace tiercel::cuda {

/// Aborts the links when a collective fails or stands still, which would otherwise hold its stream
/// for ever. Its thread looks ten times a second. Nothing here needs a GPU.
class Watchdog {
 public:
  enum class Phase : uint8_t { queued, running, finished };

  /// No collective has stalled while `job_advances`, as when a rank waits for its storage.
  Watchdog(
      Links& links, double timeout_seconds,
      std::function<bool()> job_advances = [] { return false; });

  /// Collectives come in the order of their launch. Any thread may call `phase`, which may throw.
  void watch(std::string name, std::function<Phase()> phase);

  /// The first error. It is set before the abort, so work that an abort ended never looks done.
  std::exception_ptr failure() const;
  void fail(std::exception_ptr error);
  /// Fails if any collective is unfinished, and otherwise leaves the links as they are.
  void cancel();

 private:
  struct Watched {
    std::string name;
    std::function<Phase()> phase;
    std::optional<Stopwatch> running;
  };

  void patrol(const std::stop_token& stop);
  /// Forgets what has finished, and throws if the oldest of the rest has stalled.
  bool any_unfinished();

  Links& links_;
  double timeout_seconds_;
  std::function<bool()> job_advances_;
  mutable std::mutex mutex_;
  std::deque<Watched> watched_;
  std::exception_ptr failure_;
  std::jthread thread_;
};

}  // namespace tiercel::cuda
