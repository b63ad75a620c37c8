#include "tiercel/audit/audit.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "engine_call.h"
#include "options.h"
#include "python_observer.h"
#include "tiercel/audit/paced.h"
#include "tiercel/audit/planting.h"

namespace tiercel::bindings {

void bind_audit(nb::module_& module) {
  module.attr("audit_bytes_per_record") = kAuditBytesPerRecord;

  module.def("check_audit", [](const nb::dict& values) {
    const auto [options, measures] = read_options<InferenceOptions, AuditOptions>(values);
    check_audit(options, measures);
  });

  module.def("least_for_audit", [](const nb::dict& values, const JobOutline& outline) {
    const auto [options, measures] = read_options<InferenceOptions, AuditOptions>(values);
    return least_for_audit(options, measures, outline);
  });

  module.def("audit", [](const nb::dict& values, nb::handle listener) {
    const auto [options, measures] = read_options<InferenceOptions, AuditOptions>(values);
    PythonObserver observer(listener);
    const EngineCall call;
    return audit(options, {*make_single_process(), observer}, measures);
  });

  module.def("plant_canaries", [](const nb::dict& values, const Progress& progress) {
    const auto [options, planting] = read_options<TrainOptions, Planting>(values);
    return plant_canaries(options, planting, paced(progress)).json();
  });
}

}  // namespace tiercel::bindings
