#pragma once

#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "tiercel/job/observer.h"

namespace tiercel::bindings {

/// Passes each event to the method of the same name of a Python object. Python runs its signal
/// handlers during these calls, so Ctrl-C leaves from here as an exception.
class PythonObserver final : public Observer {
 public:
  explicit PythonObserver(nb::handle target) : target_(target) {}

  void warning(const std::string& message) override {
    const nb::gil_scoped_acquire gil;
    target_.attr("warning")(to_python(message));
  }
  void planned(const RunPlan& plan) override { call("planned", plan); }
  void progress(std::string_view phase, double fraction) override {
    call("progress", phase, fraction);
  }
  void stepped(const StepMetrics& metrics) override { call("stepped", metrics); }
  void evaluated(const Evaluation& evaluation) override { call("evaluated", evaluation); }
  void started(int64_t step) override { call("started", step); }
  void note(const std::string& message) override {
    const nb::gil_scoped_acquire gil;
    target_.attr("note")(to_python(message));
  }
  int stop_request() override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<int>(target_.attr("stop_request")());
  }
  void saved(int64_t /*step*/, const std::string& folder) override {
    const nb::gil_scoped_acquire gil;
    target_.attr("saved")(to_python(folder));
  }
  void ended(const RunEnd& end) override { call("ended", end); }

 private:
  template <typename... Arguments>
  void call(const char* method, const Arguments&... arguments) {
    const nb::gil_scoped_acquire gil;
    target_.attr(method)(nb::cast(arguments, nb::rv_policy::copy)...);
  }

  nb::handle target_;
};

}  // namespace tiercel::bindings
