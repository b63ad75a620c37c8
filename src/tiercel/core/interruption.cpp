#include "tiercel/core/interruption.h"

#include <algorithm>
#include <exception>
#include <thread>
#include <utility>

namespace tiercel {
namespace {

thread_local InterruptionScope* innermost_scope = nullptr;

}  // namespace

InterruptionScope::InterruptionScope(std::function<void()> poll)
    : poll_(std::move(poll)), outer_(std::exchange(innermost_scope, this)) {}

InterruptionScope::~InterruptionScope() { innermost_scope = outer_; }

void check_interruption() {
  InterruptionScope* scope = innermost_scope;
  // A second exception would end the process, if destructors are clearing up after a first.
  if (scope == nullptr || std::uncaught_exceptions() > 0) return;
  const auto now = std::chrono::steady_clock::now();
  if (now < scope->next_poll_) return;
  scope->next_poll_ = now + kTimeBetweenPolls;
  scope->poll_();
}

void sleep_interruptibly(std::chrono::duration<double> time) {
  const auto end = std::chrono::steady_clock::now() + time;
  for (auto left = time; left.count() > 0; left = end - std::chrono::steady_clock::now()) {
    check_interruption();
    std::this_thread::sleep_for(std::min<decltype(left)>(left, kTimeBetweenPolls));
  }
}

}  // namespace tiercel
