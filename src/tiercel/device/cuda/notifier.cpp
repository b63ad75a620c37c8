#include "tiercel/device/cuda/notifier.h"

namespace tiercel::cuda {
namespace {

std::exception_ptr error_of(const std::function<void()>& action) {
  try {
    action();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace

Notifier::Notifier() : thread_([this](const std::stop_token& stop) { serve(stop); }) {}

void Notifier::add(std::function<void()> wait, Completion done) {
  const std::scoped_lock lock(mutex_);
  requests_.push_back({std::move(wait), std::move(done)});
  changed_.notify_all();
}

void Notifier::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return requests_.empty() && !busy_; });
}

void Notifier::serve(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return !requests_.empty(); })) {
    {
      const Request request = std::move(requests_.front());
      requests_.pop_front();
      busy_ = true;
      lock.unlock();
      request.done(error_of(request.wait));
    }
    lock.lock();
    busy_ = false;
    changed_.notify_all();
  }
}

}  // namespace tiercel::cuda
