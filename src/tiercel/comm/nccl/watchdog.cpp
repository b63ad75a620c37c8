#include "tiercel/comm/nccl/watchdog.h"

#include <utility>

namespace tiercel::cuda {

Watchdog::Watchdog(Links& links, double timeout_seconds, std::function<bool()> job_advances)
    : links_(links),
      timeout_seconds_(timeout_seconds),
      job_advances_(std::move(job_advances)),
      thread_([this](const std::stop_token& stop) { patrol(stop); }) {}

void Watchdog::watch(std::string name, std::function<Phase()> phase) {
  const std::scoped_lock lock(mutex_);
  watched_.push_back({std::move(name), std::move(phase)});
}

std::exception_ptr Watchdog::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

void Watchdog::fail(std::exception_ptr error) {
  {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::move(error);
  }
  links_.abort();
}

void Watchdog::cancel() {
  try {
    if (any_unfinished()) throw RunError("the transfers between GPUs were cancelled");
  } catch (const RunError&) {
    fail(std::current_exception());
  }
}

void Watchdog::patrol(const std::stop_token& stop) {
  std::mutex asleep;
  std::unique_lock lock(asleep);
  std::condition_variable_any alarm;
  try {
    while (!stop.stop_requested() && !failure()) {
      if (any_unfinished()) links_.check_health();
      alarm.wait_for(lock, stop, std::chrono::milliseconds(100), [] { return false; });
    }
  } catch (const std::exception&) {
    fail(std::current_exception());
  }
}

bool Watchdog::any_unfinished() {
  const std::scoped_lock lock(mutex_);
  for (; !watched_.empty(); watched_.pop_front()) {
    Watched& oldest = watched_.front();
    const Phase phase = oldest.phase();
    if (phase == Phase::finished) continue;
    if (phase == Phase::running && !oldest.running) oldest.running.emplace();
    if (oldest.running && oldest.running->seconds() > timeout_seconds_ && !job_advances_()) {
      throw RunError(
          "timed out after {:g} s of waiting for {} between GPUs. If a rank can be so late, set "
          "TIERCEL_COLLECTIVE_TIMEOUT to more seconds",
          timeout_seconds_, oldest.name);
    }
    return true;
  }
  return false;
}

}  // namespace tiercel::cuda
