#pragma once

#include <array>
#include <chrono>
#include <cstdint>

#include "tiercel/store/direction.h"

namespace tiercel {

/// Spaces transfers so that they keep to a rate.
class Pacer {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Pacer(double bytes_per_second) : bytes_per_second_(bytes_per_second) {}

  /// Books a transfer, and returns when it may start.
  Clock::time_point admit(int64_t bytes, Clock::time_point now = Clock::now());

 private:
  double bytes_per_second_;
  Clock::time_point paid_until_;
};

/// Estimates a device's recent read and write rates from transfers that overlap. Each moment is
/// charged to the transfers then in flight, by their size, so that idle time counts for nothing.
class RateMeter {
 public:
  RateMeter();

  /// Returns the mark that `end` needs.
  double begin(int64_t bytes, double now_seconds);
  /// Returns the seconds charged to the transfer.
  double end(int64_t bytes, double mark, double now_seconds);

  void record(Direction direction, int64_t bytes, double seconds);
  /// Forgets what was recorded in favour of a rate measured otherwise.
  void assume(Direction direction, double bytes_per_second);
  double bytes_per_second(Direction direction) const;

 private:
  struct Sums {
    double bytes = 0;
    double seconds = 0;
  };

  void advance(double now_seconds);

  std::array<Sums, 2> recent_;
  int64_t bytes_in_flight_ = 0;
  double seconds_per_byte_ = 0;  ///< Charged since the device was last idle.
  double updated_seconds_ = 0;
};

}  // namespace tiercel
