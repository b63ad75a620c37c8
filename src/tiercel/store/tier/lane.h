#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "tiercel/core/error.h"
#include "tiercel/core/stopwatch.h"
#include "tiercel/store/tier/device_lock.h"
#include "tiercel/store/tier/rates.h"

namespace tiercel {

/// The queue in front of one device. Its thread starts jobs in order, as the device's depth, its
/// rate cap and its lock allow, and it measures how fast they go.
class Lane {
 public:
  struct Job {
    Direction direction;
    int64_t bytes;
    std::function<void(Completion)> start;
    Completion done;
  };

  /// `lock` may be null.
  Lane(int depth, std::optional<double> cap_bytes_per_second, std::unique_ptr<DeviceLock> lock);
  /// Every job must have ended.
  ~Lane();

  void submit(Job job);
  /// While this is set, jobs fail instead of starting.
  void set_cancelling(bool cancelling);

  double bytes_per_second(Direction direction) const;
  /// The rate for as many reads as writes, which is how chunks move.
  double mixed_bytes_per_second() const;
  /// Replaces the estimate.
  void assume_rate(Direction direction, double bytes_per_second);

 private:
  using Lock = std::unique_lock<std::mutex>;

  void serve();
  void start(Job job, Lock& lock);
  void finish(Direction direction, int64_t bytes, double mark, bool succeeded);
  double capped(double bytes_per_second) const;

  const int depth_;
  const std::optional<double> cap_bytes_per_second_;
  const std::unique_ptr<DeviceLock> device_lock_;
  const Stopwatch clock_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Job> queue_;
  std::optional<Pacer> pacer_;
  RateMeter meter_;
  int in_flight_ = 0;
  bool cancelling_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

/// What a transfer ends with when it is cancelled.
std::exception_ptr cancellation();

}  // namespace tiercel
