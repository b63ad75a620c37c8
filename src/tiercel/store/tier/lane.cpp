#include "tiercel/store/tier/lane.h"

#include <algorithm>

namespace tiercel {
namespace {

/// A device that is always busy may still have room for more requests at once. Rating it a little
/// above what it was seen to do lets its share grow until its queue fills.
constexpr double kHeadroom = 1.04;

}  // namespace

Lane::Lane(int depth, std::optional<double> cap_bytes_per_second, std::unique_ptr<DeviceLock> lock)
    : depth_(depth), cap_bytes_per_second_(cap_bytes_per_second), device_lock_(std::move(lock)) {
  if (cap_bytes_per_second) {
    pacer_.emplace(*cap_bytes_per_second);
    meter_.assume(Direction::kRead, *cap_bytes_per_second);
    meter_.assume(Direction::kWrite, *cap_bytes_per_second);
  }
  thread_ = std::thread([this] { serve(); });
}

Lane::~Lane() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Lane::submit(Job job) {
  const Lock lock(mutex_);
  queue_.push_back(std::move(job));
  if (queue_.size() == 1) wake_.notify_one();
}

void Lane::set_cancelling(bool cancelling) {
  const Lock lock(mutex_);
  cancelling_ = cancelling;
  if (cancelling && cap_bytes_per_second_) pacer_.emplace(*cap_bytes_per_second_);
  wake_.notify_one();
}

double Lane::bytes_per_second(Direction direction) const {
  const Lock lock(mutex_);
  return capped(meter_.bytes_per_second(direction));
}

double Lane::mixed_bytes_per_second() const {
  const Lock lock(mutex_);
  return capped(2 / (1 / meter_.bytes_per_second(Direction::kRead) +
                     1 / meter_.bytes_per_second(Direction::kWrite)));
}

void Lane::assume_rate(Direction direction, double bytes_per_second) {
  const Lock lock(mutex_);
  meter_.assume(direction, bytes_per_second);
}

void Lane::serve() {
  Lock lock(mutex_);
  for (;;) {
    wake_.wait(lock, [this] {
      return stopping_ || (!queue_.empty() && (cancelling_ || in_flight_ < depth_));
    });
    if (stopping_) return;
    if (pacer_ && !cancelling_) {
      wake_.wait_until(lock, pacer_->admit(queue_.front().bytes), [this] { return cancelling_; });
    }
    if (device_lock_ && device_lock_->should_yield()) {
      wake_.wait(lock, [this] { return in_flight_ == 0; });
      device_lock_->release();
    }
    Job job = std::move(queue_.front());
    queue_.pop_front();
    start(std::move(job), lock);
    lock.lock();
  }
}

/// Gives up `lock`.
void Lane::start(Job job, Lock& lock) {
  ++in_flight_;
  // The wait for the device's lock is measured too: a shared device is a slower one.
  const double mark = meter_.begin(job.bytes, clock_.seconds());
  const bool cancelled = cancelling_;
  lock.unlock();
  Completion end = [this, direction = job.direction, bytes = job.bytes, mark,
                    done = std::move(job.done)](const std::exception_ptr& error) {
    finish(direction, bytes, mark, error == nullptr);
    done(error);
  };
  if (cancelled) return end(cancellation());
  if (device_lock_ && !device_lock_->held()) device_lock_->acquire();
  job.start(std::move(end));
}

void Lane::finish(Direction direction, int64_t bytes, double mark, bool succeeded) {
  const Lock lock(mutex_);
  const double seconds = meter_.end(bytes, mark, clock_.seconds());
  if (succeeded) {
    meter_.record(direction, bytes, in_flight_ < depth_ ? seconds / kHeadroom : seconds);
  }
  --in_flight_;
  if (!queue_.empty()) {
    wake_.notify_one();
  } else if (in_flight_ == 0 && device_lock_) {
    device_lock_->release();
  }
}

double Lane::capped(double bytes_per_second) const {
  return std::min(bytes_per_second, cap_bytes_per_second_.value_or(bytes_per_second));
}

std::exception_ptr cancellation() {
  return std::make_exception_ptr(RunError("the transfer was cancelled"));
}

}  // namespace tiercel
