#pragma once

#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "tiercel/core/error.h"
#include "tiercel/job/observer.h"

namespace tiercel {

/// Carries warnings from any thread to the one that may call the observer.
class WarningQueue {
 public:
  explicit WarningQueue(Observer& observer) : observer_(observer) {}
  /// Delivers the last ones, such as what a store could not remove as it closed.
  ~WarningQueue() {
    try {
      deliver();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the run is over already.
    }
  }
  WarningQueue(const WarningQueue&) = delete;
  WarningQueue& operator=(const WarningQueue&) = delete;

  Warn sink() {
    return [this](const std::string& message) {
      const std::scoped_lock lock(mutex_);
      waiting_.push_back(message);
    };
  }

  void deliver() {
    std::unique_lock lock(mutex_);
    const std::vector<std::string> messages = std::exchange(waiting_, {});
    lock.unlock();
    for (const std::string& message : messages) observer_.warning(message);
  }

 private:
  Observer& observer_;
  std::mutex mutex_;
  std::vector<std::string> waiting_;
};

}  // namespace tiercel
