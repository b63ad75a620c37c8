#include <nanobind/stl/filesystem.h>

#include "bindings.h"
#include "options.h"
#include "tiercel/core/ram_disk.h"
#include "tiercel/engine/evaluation.h"
#include "tiercel/engine/merge.h"
#include "tiercel/engine/training_memory.h"
#include "tiercel/plan/budget/least_memory.h"

namespace tiercel::bindings {

void bind_memory(nb::module_& module) {
  nb::class_<JobOutline>(module, "JobOutline").def(nb::init<int, int, int64_t, int64_t>());

  nb::class_<LeastMemory>(module, "LeastMemory")
      .def_ro("bytes", &LeastMemory::bytes)
      .def_ro("written_bytes", &LeastMemory::written_bytes)
      .def_prop_ro("remedies", [](const LeastMemory& least) { return to_python(least.remedies); });

  module.def("is_in_ram", is_in_ram);
  module.def("folder_on_disk", folder_on_disk);
  module.def("least_for_training", [](const nb::dict& values, const JobOutline& outline) {
    return least_for_training(read_options<TrainOptions>(values), outline);
  });
  module.def("least_for_evaluation", [](const nb::dict& values, const JobOutline& outline) {
    const auto [options, data] = read_options<InferenceOptions, RowOptions>(values);
    return least_for_evaluation(options, data, outline);
  });
  module.def("least_for_merging", [](const nb::dict& values, const JobOutline& /*outline*/) {
    return least_for_merging(read_options<MergeOptions>(values));
  });
}

}  // namespace tiercel::bindings
