#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

namespace tiercel {

struct TrainOptions;

namespace bindings {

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
void bind_outputs(nb::module_& module);
void bind_planning(nb::module_& module);
void bind_s3(nb::module_& module);
void bind_stored_runs(nb::module_& module);
void bind_training(nb::module_& module);

/// Reads options by the names of `tiercel.options.Options`. Absent ones keep their defaults.
TrainOptions read_train_options(const nb::dict& values);

/// Leaves `value` as it is unless `values` has the option.
template <typename Value>
void read_option(const nb::dict& values, const char* option, Value& value) {
  if (values.contains(option)) value = nb::cast<Value>(values[option]);
}

/// Text that may hold a file's name, which need not be UTF-8.
inline nb::str to_python(std::string_view text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

}  // namespace bindings
}  // namespace tiercel
