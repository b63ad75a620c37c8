#include <exception>

#include "bindings.h"
#include "tiercel/core/error.h"

namespace tiercel::bindings {
namespace {

void raise_as(const char* class_name, const std::exception& error) {
  const nb::object type = nb::module_::import_("tiercel.errors").attr(class_name);
  PyErr_SetObject(type.ptr(), to_python(error.what()).ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const UserError& error) {
    raise_as("UserError", error);
  } catch (const RunError& error) {
    raise_as("RunError", error);
  }
}

}  // namespace
}  // namespace tiercel::bindings

NB_MODULE(_engine, module) {
  using namespace tiercel::bindings;
  // An exception that is on its way out at exit still holds our objects.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.attr("version") = TIERCEL_VERSION;
  bind_audit(module);
  bind_data(module);
  bind_inference(module);
  bind_job(module);
  bind_limited_call(module);
  bind_machine(module);
  bind_memory(module);
  bind_module_grid(module);
  bind_optimizer(module);
  bind_options(module);
  bind_outputs(module);
  bind_planning(module);
  bind_s3(module);
  bind_stored_runs(module);
  bind_training(module);
}
