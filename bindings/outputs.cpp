#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "options.h"
#include "tiercel/output/cut_off_saves.h"
#include "tiercel/output/output_files.h"

namespace tiercel::bindings {
namespace {

Warn passing_notes_to(nb::handle note) {
  return [note](const std::string& message) {
    const nb::gil_scoped_acquire with_gil;
    note(to_python(message));
  };
}

}  // namespace

void bind_outputs(nb::module_& module) {
  nb::class_<OutputFiles>(module, "OutputFiles")
      .def(nb::init<>())
      .def("add", &OutputFiles::add)
      .def("add_replaceable", &OutputFiles::add_replaceable)
      .def("spare", &OutputFiles::spare)
      .def("require_replaceable", &OutputFiles::require_replaceable, nb::arg("overwrite").none());

  module.def("outputs_of_run", [](const nb::dict& values, int ranks) {
    return outputs_of_run(read_options<TrainOptions>(values), ranks);
  });

  module.def("finish_save_in", [](const std::filesystem::path& folder, nb::handle note) {
    const nb::gil_scoped_release without_gil;
    finish_save_in(folder, passing_notes_to(note));
  });

  module.def("finish_output_save",
             [](const std::filesystem::path& out, bool overwrites, nb::handle note) {
               const nb::gil_scoped_release without_gil;
               finish_saves({}, out, overwrites, passing_notes_to(note));
             });
}

}  // namespace tiercel::bindings
