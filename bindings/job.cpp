#include "tiercel/comm/job.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "engine_call.h"
#include "tiercel/comm/cores.h"
#include "tiercel/comm/launcher.h"
#include "tiercel/comm/mpi_loader.h"
#include "tiercel/core/activity.h"
#include "tiercel/core/interruption.h"

namespace tiercel::bindings {
namespace {

/// Lets Ctrl-C and SIGTERM end a wait for other ranks.
void run_signal_handlers() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// Python leaves a job at a moment of its choosing, and not when the object is collected.
class Membership {
 public:
  Membership() {
    const InterruptionScope signals(run_signal_handlers);
    job_ = join_job();
  }

  Job& job() const {
    TIERCEL_ASSERT(job_ != nullptr);
    return *job_;
  }
  std::vector<std::string> exchange(const std::string& message) const {
    const InterruptionScope signals(run_signal_handlers);
    return job().exchange(message);
  }
  int take_cores(int threads) {
    const InterruptionScope signals(run_signal_handlers);
    return cores_.emplace(job(), threads).threads();
  }
  void leave() {
    cores_.reset();
    job_.reset();
  }

 private:
  std::unique_ptr<Job> job_;
  std::optional<OwnCores> cores_;
};

void bind_membership(nb::module_& module) {
  const nb::call_guard<EngineCall> without_gil;
  const nb::class_<Communicator> communicator(module, "Communicator");

  nb::class_<Membership>(module, "Job")
      .def(nb::init<>(), without_gil)
      .def_prop_ro("rank", [](const Membership& self) { return self.job().rank(); })
      .def_prop_ro("ranks", [](const Membership& self) { return self.job().ranks(); })
      .def_prop_ro("host_ranks", [](const Membership& self) { return self.job().host_ranks(); })
      .def("exchange", &Membership::exchange, without_gil)
      .def("enter_stage",
           [](Membership& self, const std::string& stage) { self.job().enter_stage(stage); })
      .def("take_cores", &Membership::take_cores, without_gil)
      .def("throw_if_stopped", [](const Membership& self) { self.job().throw_if_stopped(); })
      .def("fail",
           [](Membership& self, int exit_code, const nb::bytes& message) {
             const std::string_view text(message.c_str(), message.size());
             const nb::gil_scoped_release released;
             return self.job().fail(exit_code, text);
           })
      .def(
          "communicator", [](Membership& self) -> Communicator& { return self.job(); },
          nb::rv_policy::reference_internal)
      .def("leave", &Membership::leave, without_gil);
}

}  // namespace

void bind_job(nb::module_& module) {
  nb::class_<Launch>(module, "Launch")
      .def_ro("launcher", &Launch::launcher)
      .def_ro("task", &Launch::task)
      .def_ro("tasks", &Launch::tasks);

  nb::class_<Verdict>(module, "Verdict")
      .def_prop_ro("exit_code", [](const Verdict& verdict) { return verdict.cause.exit_code; })
      .def_prop_ro("message",
                   [](const Verdict& verdict) { return to_python(verdict.cause.message); })
      .def_ro("reports", &Verdict::reports);

  bind_membership(module);
  module.def("find_launch", &find_launch);
  module.def("note_progress", &note_progress);
  module.def("limit_wait_at_exit", &limit_wait_at_exit);
  module.def("collective_timeout_seconds", &default_collective_timeout_seconds);
  module.def("peer_timeout_seconds", &default_peer_timeout_seconds);
  module.def("mpi_launcher", &mpi_launcher);
  module.def("mpi_module_folder", &mpi_module_folder);
}

}  // namespace tiercel::bindings
