#include "tiercel/store/tier/waiting_room.h"

#include <utility>

namespace tiercel {

WaitingRoom::WaitingRoom(std::mutex& mutex, Outage outage, std::function<void()> before_retries)
    : mutex_(mutex), outage_(std::move(outage)), before_retries_(std::move(before_retries)) {}

WaitingRoom::~WaitingRoom() {
  {
    const Lock lock(mutex_);
    closing_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

bool WaitingRoom::admit(std::string_view cause, Retry retry) {
  if (retries_.empty()) {
    const std::optional<Outage::Seconds> wait = outage_.wait_after(cause);
    if (!wait) return false;
    due_ = Clock::now() + std::chrono::ceil<Clock::duration>(*wait);
    if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
    wake_.notify_one();
  }
  retries_.push_back(std::move(retry));
  return true;
}

void WaitingRoom::retry_now() {
  due_ = Clock::now();
  wake_.notify_one();
}

void WaitingRoom::serve() {
  Lock lock(mutex_);
  while (!closing_) {
    if (retries_.empty()) {
      wake_.wait(lock);
    } else if (const Clock::time_point due = due_; Clock::now() < due) {
      wake_.wait_until(lock, due);
    } else {
      before_retries_();
      for (const Retry& retry : std::exchange(retries_, {})) retry(lock);
    }
  }
}

}  // namespace tiercel
