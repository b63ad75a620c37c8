#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "tiercel/core/error.h"
#include "tiercel/core/stopwatch.h"

namespace tiercel {

inline constexpr double kDefaultStorageTimeoutSeconds = 3600;

/// Paces the attempts at storage that has stopped working, and tells the user of the pause. It is
/// not safe for several threads at once.
class Outage {
 public:
  using Seconds = std::chrono::duration<double>;

  Outage(double timeout_seconds, Warn warn)
      : timeout_seconds_(timeout_seconds), warn_(std::move(warn)) {}

  /// Follows a failed attempt. Gives the wait before the next, or nothing once the time is over.
  std::optional<Seconds> wait_after(std::string_view cause);
  /// Follows an attempt that worked. The next failure has the whole time again.
  void end();

  bool is_going_on() const { return began_.has_value(); }

 private:
  double timeout_seconds_;
  Warn warn_;
  std::optional<Stopwatch> began_;
};

}  // namespace tiercel
