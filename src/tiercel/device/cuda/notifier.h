#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "tiercel/core/error.h"

namespace tiercel::cuda {

/// A thread that sleeps through one stream's work, and reports each end in order. A callback on
/// the stream would hold the stream up, and is never called after an error.
class Notifier {
 public:
  Notifier();

  /// Calls `wait`, and then `done` with whatever that threw.
  void add(std::function<void()> wait, Completion done);
  /// Returns when every `done` has returned.
  void drain();

 private:
  struct Request {
    std::function<void()> wait;
    Completion done;
  };

  void serve(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Request> requests_;
  bool busy_ = false;
  std::jthread thread_;
};

}  // namespace tiercel::cuda
