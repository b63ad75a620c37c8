#include "tiercel/store/tier/rates.h"

#include <algorithm>
#include <cmath>

#include "tiercel/core/units.h"

namespace tiercel {
namespace {

/// Idle time that may be made up for. It hides late wake-ups and the gaps between chunks.
constexpr std::chrono::milliseconds kBurst(30);

/// The meter's memory is about this much busy time or this many bytes, whichever comes first,
/// and always several transfers.
constexpr double kMemorySeconds = 0.2;
constexpr double kMemoryBytes = 512 * kMiB;
constexpr double kMemoryTransfers = 4;

constexpr double kUnmeasuredBytesPerSecond = 500e6;
constexpr double kAssumedSeconds = 0.05;

}  // namespace

Pacer::Clock::time_point Pacer::admit(int64_t bytes, Clock::time_point now) {
  const std::chrono::duration<double> cost(static_cast<double>(bytes) / bytes_per_second_);
  paid_until_ = std::max(paid_until_, now - kBurst) + std::chrono::ceil<Clock::duration>(cost);
  return paid_until_;
}

RateMeter::RateMeter() {
  assume(Direction::kRead, kUnmeasuredBytesPerSecond);
  assume(Direction::kWrite, kUnmeasuredBytesPerSecond);
}

double RateMeter::begin(int64_t bytes, double now_seconds) {
  advance(now_seconds);
  bytes_in_flight_ += bytes;
  return seconds_per_byte_;
}

double RateMeter::end(int64_t bytes, double mark, double now_seconds) {
  advance(now_seconds);
  bytes_in_flight_ -= bytes;
  return (seconds_per_byte_ - mark) * static_cast<double>(bytes);
}

void RateMeter::record(Direction direction, int64_t bytes, double seconds) {
  const auto size = static_cast<double>(bytes);
  const double ageing = seconds / kMemorySeconds + size / kMemoryBytes;
  const double kept = std::exp(-std::min(ageing, 1 / kMemoryTransfers));
  Sums& sums = recent_.at(static_cast<size_t>(direction));
  sums = {.bytes = sums.bytes * kept + size, .seconds = sums.seconds * kept + seconds};
}

void RateMeter::assume(Direction direction, double bytes_per_second) {
  recent_.at(static_cast<size_t>(direction)) = {.bytes = bytes_per_second * kAssumedSeconds,
                                                .seconds = kAssumedSeconds};
}

double RateMeter::bytes_per_second(Direction direction) const {
  const Sums& sums = recent_.at(static_cast<size_t>(direction));
  return sums.bytes / sums.seconds;
}

void RateMeter::advance(double now_seconds) {
  if (bytes_in_flight_ == 0) {
    seconds_per_byte_ = 0;
  } else {
    seconds_per_byte_ += (now_seconds - updated_seconds_) / static_cast<double>(bytes_in_flight_);
  }
  updated_seconds_ = now_seconds;
}

}  // namespace tiercel
