#include <linux/io_uring.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "bindings.h"
#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/core/cpus.h"
#include "tiercel/core/error.h"
#include "tiercel/core/host.h"
#include "tiercel/core/units.h"
#include "tiercel/device/cuda_loader.h"
#include "tiercel/engine/check/checked_device.h"
#include "tiercel/job/device_choice.h"

namespace tiercel::bindings {
namespace {

/// Why the kernel gives this process no io_uring, or nothing if it does.
std::string io_uring_refusal() {
  io_uring_params parameters{};
  const auto ring = static_cast<int>(syscall(SYS_io_uring_setup, 1, &parameters));
  if (ring < 0) return system_message(errno);
  close(ring);
  return {};
}

}  // namespace

void bind_machine(nb::module_& module) {
  nb::class_<CpuDescription>(module, "CpuDescription")
      .def_ro("model_name", &CpuDescription::model_name)
      .def_ro("instruction_set", &CpuDescription::instruction_set)
      .def_ro("native_bf16", &CpuDescription::native_bf16);

  nb::class_<CudaStatus>(module, "CudaStatus")
      .def_ro("built", &CudaStatus::built)
      .def_ro("usable", &CudaStatus::usable)
      .def_ro("gpus", &CudaStatus::gpus)
      .def_ro("gpu_name", &CudaStatus::gpu_name)
      .def_ro("libraries", &CudaStatus::libraries)
      .def_prop_ro("reason", [](const CudaStatus& status) { return to_python(status.reason); });

  module.def("probe_cuda", probe_cuda);
  module.def("gpu_check_failure", gpu_check_failure, nb::call_guard<nb::gil_scoped_release>());
  module.def("describe_cpu", describe_cpu);
  module.def("usable_cores", usable_cores);
  module.def("default_threads", default_threads);
  module.def("use_own_cpus", use_own_cpus);
  module.def("available_memory_bytes", available_memory_bytes);
  module.def("resident_bytes", resident_bytes);
  module.def("io_uring_refusal", io_uring_refusal);
  module.def("parse_bytes", parse_bytes);
  module.def("format_bytes", format_bytes);
}

}  // namespace tiercel::bindings
