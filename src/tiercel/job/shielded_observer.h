#pragma once

#include <algorithm>
#include <exception>
#include <functional>

#include "tiercel/job/observer.h"

namespace tiercel {

/// Keeps an observer's exception from destroying state that could be saved. Once the shield is up,
/// the first one is held back and counts as a request to stop. A second one passes.
class ShieldedObserver final : public Observer {
 public:
  explicit ShieldedObserver(Observer& observer) : observer_(observer) {}

  void raise_shield() { is_up_ = true; }
  bool is_up() const { return is_up_; }
  const std::exception_ptr& held() const { return held_; }

  void warning(const std::string& message) override { pass(&Observer::warning, message); }
  void planned(const RunPlan& plan) override { pass(&Observer::planned, plan); }
  void progress(std::string_view phase, double fraction) override {
    pass(&Observer::progress, phase, fraction);
  }
  void stepped(const StepMetrics& metrics) override { pass(&Observer::stepped, metrics); }
  void evaluated(const Evaluation& result) override { pass(&Observer::evaluated, result); }
  void started(int64_t step) override { pass(&Observer::started, step); }
  void note(const std::string& message) override { pass(&Observer::note, message); }
  void saved(int64_t step, const std::string& folder) override {
    pass(&Observer::saved, step, folder);
  }
  void ended(const RunEnd& end) override { pass(&Observer::ended, end); }

  /// A request stands once it is made, since the run may have cut a step short for it.
  int stop_request() override {
    pass([this](Observer& observer) { request_ = std::max(request_, observer.stop_request()); });
    return request_ == 0 && held_ ? 1 : request_;
  }

 private:
  template <typename Call, typename... Arguments>
  void pass(Call call, const Arguments&... arguments) {
    try {
      std::invoke(call, observer_, arguments...);
    } catch (const std::exception&) {
      if (!is_up_ || held_) throw;
      held_ = std::current_exception();
    }
  }

  Observer& observer_;
  bool is_up_ = false;
  int request_ = 0;
  std::exception_ptr held_;
};

}  // namespace tiercel
