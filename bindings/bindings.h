#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

namespace tiercel::bindings {

namespace nb = nanobind;

void bind_audit(nb::module_& module);
void bind_data(nb::module_& module);
void bind_inference(nb::module_& module);
void bind_job(nb::module_& module);
void bind_limited_call(nb::module_& module);
void bind_machine(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_module_grid(nb::module_& module);
void bind_optimizer(nb::module_& module);
void bind_options(nb::module_& module);
void bind_outputs(nb::module_& module);
void bind_planning(nb::module_& module);
void bind_s3(nb::module_& module);
void bind_stored_runs(nb::module_& module);
void bind_training(nb::module_& module);

/// Text that may hold a file's name, which need not be UTF-8.
inline nb::str to_python(std::string_view text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

}  // namespace tiercel::bindings
