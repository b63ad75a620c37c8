#include "tiercel/engine/run/run_poller.h"

namespace tiercel {
namespace {

/// A step that is about to end is worth waiting for.
constexpr double kGraceSeconds = 2;

}  // namespace

Executor::Poll RunPoller::poll(std::string_view phase, StepCutter* cutter) {
  return [this, phase, cutter](double fraction) {
    phase_ = phase;
    fraction_ = fraction;
    report();
    if (cutter == nullptr || !since_request_) return;
    if (observer_.held() || since_request_->seconds() >= kGraceSeconds) cutter->cut();
  };
}

void RunPoller::report() {
  warnings_.deliver();
  observer_.progress(phase_, fraction_);
  if (observer_.is_up() && observer_.stop_request() > 0 && !since_request_)
    since_request_.emplace();
}

}  // namespace tiercel
