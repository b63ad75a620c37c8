#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>

#include "tiercel/store/path.h"

namespace tiercel::testing {

/// What a FaultyPath does wrong. It may be changed while the path is in use.
struct Faults {
  std::atomic<int64_t> writable_bytes = INT64_MAX;  ///< After these, the disk is full.
  std::atomic<int> lost_writes = 0;                 ///< These succeed and store nothing.
  std::atomic<int> failed_reads = 0;
  std::atomic<int> corrupted_reads = 0;      ///< These succeed with one bit wrong.
  std::atomic<double> bytes_per_second = 0;  ///< If not 0, the device is no faster than this.
};

class FaultyPath final : public Path {
 public:
  FaultyPath(std::unique_ptr<Path> inner, Faults& faults)
      : faults_(faults), inner_(std::move(inner)) {}

  const PathTraits& traits() const override { return inner_->traits(); }
  Place allocate(int64_t bytes, int64_t limit_bytes) override {
    return inner_->allocate(bytes, limit_bytes);
  }
  void release(Place place) override { inner_->release(place); }
  void trim() override { inner_->trim(); }
  void cancel() override { inner_->cancel(); }

  void write(Place place, const std::byte* bytes, Completion done) override {
    if ((faults_.writable_bytes -= place.bytes) < 0) return done(failure("the disk is full"));
    if (strikes(faults_.lost_writes)) return done(nullptr);
    inner_->write(place, bytes, slowed(place, std::move(done)));
  }

  void read(Place place, std::byte* bytes, Completion done) override {
    if (strikes(faults_.failed_reads)) return done(failure("the disk does not answer"));
    if (strikes(faults_.corrupted_reads)) {
      done = [last = bytes + place.bytes - 1, done](const std::exception_ptr& error) {
        *last ^= std::byte{1};
        done(error);
      };
    }
    inner_->read(place, bytes, slowed(place, std::move(done)));
  }

 private:
  using Clock = std::chrono::steady_clock;

  static bool strikes(std::atomic<int>& count) { return count > 0 && count-- > 0; }
  static std::exception_ptr failure(const char* cause) {
    return std::make_exception_ptr(RunError("{}", cause));
  }

  /// Holds the completion back until a device that serves one transfer at a time would be done.
  Completion slowed(Place place, Completion done) {
    const double bytes_per_second = faults_.bytes_per_second;
    if (bytes_per_second == 0) return done;
    const std::chrono::duration<double> cost(static_cast<double>(place.bytes) / bytes_per_second);
    const std::lock_guard lock(mutex_);
    busy_until_ = std::max(busy_until_, Clock::now()) + std::chrono::ceil<Clock::duration>(cost);
    return [due = busy_until_, done = std::move(done)](const std::exception_ptr& error) {
      std::thread([due, done, error] {
        std::this_thread::sleep_until(due);
        done(error);
      }).detach();
    };
  }

  Faults& faults_;
  std::mutex mutex_;
  Clock::time_point busy_until_;
  std::unique_ptr<Path> inner_;
};

}  // namespace tiercel::testing
