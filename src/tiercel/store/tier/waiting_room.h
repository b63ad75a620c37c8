#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <string_view>
#include <thread>
#include <vector>

#include "tiercel/core/outage.h"

namespace tiercel {

/// Holds work that storage has refused, and starts all of it again at the pace of an Outage.
/// It uses its owner's mutex, which must be held for every call but the destructor.
class WaitingRoom {
 public:
  using Lock = std::unique_lock<std::mutex>;
  using Retry = std::function<void(Lock&)>;

  /// `before_retries` and each Retry are called on the room's thread, with the mutex held.
  WaitingRoom(std::mutex& mutex, Outage outage, std::function<void()> before_retries);
  /// The room must be empty.
  ~WaitingRoom();

  /// False once the outage has used up its time. `cause` is for the user.
  bool admit(std::string_view cause, Retry retry);
  bool is_empty() const { return retries_.empty(); }
  void retry_now();
  void end_outage() { outage_.end(); }

 private:
  using Clock = std::chrono::steady_clock;

  void serve();

  std::mutex& mutex_;
  Outage outage_;
  const std::function<void()> before_retries_;
  std::condition_variable wake_;
  std::vector<Retry> retries_;
  Clock::time_point due_;
  bool closing_ = false;
  std::thread thread_;  ///< Started by the first outage.
};

}  // namespace tiercel
