#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "options.h"
#include "tiercel/checkpoint/stored_options.h"

namespace tiercel::bindings {

void bind_stored_runs(nb::module_& module) {
  nb::class_<StoredRun>(module, "StoredRun")
      .def_ro("source", &StoredRun::source)
      .def_ro("model_files", &StoredRun::model_files)
      .def_ro("options", &StoredRun::options)
      .def_prop_ro("caller_options",
                   [](const StoredRun& run) { return run.manifest.caller_options; })
      .def_prop_ro("facts", [](const StoredRun& run) { return run.manifest.facts; })
      .def_prop_ro("ranks", [](const StoredRun& run) { return Grid{run.manifest.grid}.ranks(); })
      .def_prop_ro("device", [](const StoredRun& run) { return run.manifest.device; });

  module.def("find_stored_run", [](const nb::dict& values) {
    return find_stored_run(read_options<TrainOptions>(values));
  });
}

}  // namespace tiercel::bindings
