#pragma once

#include <optional>
#include <string_view>

#include "tiercel/core/interruption.h"
#include "tiercel/core/stopwatch.h"
#include "tiercel/job/shielded_observer.h"
#include "tiercel/job/warning_queue.h"
#include "tiercel/schedule/executor/executor.h"

namespace tiercel {

/// Keeps a training run in touch with its observer in every stage: it delivers warnings, reports
/// progress, and acts on a request to stop. It lives on the thread that called `train`.
class RunPoller {
 public:
  explicit RunPoller(Observer& observer) : observer_(observer) {}

  ShieldedObserver& observer() { return observer_; }
  WarningQueue& warnings() { return warnings_; }

  /// `phase` must outlive this object. With a `cutter`, a request to stop cuts the work short,
  /// unless that ends within moments.
  Executor::Poll poll(std::string_view phase, StepCutter* cutter = nullptr);

 private:
  void report();

  ShieldedObserver observer_;
  WarningQueue warnings_{observer_};
  std::string_view phase_ = "planning";
  double fraction_ = 0;
  std::optional<Stopwatch> since_request_;
  InterruptionScope scope_{[this] { report(); }};
};

}  // namespace tiercel
