#pragma once

#include "bindings.h"
#include "tiercel/core/interruption.h"

namespace tiercel::bindings {

/// Around a call of the engine that may be long. It releases the GIL, and lets Python's signal
/// handlers run, whose exceptions end the call.
class EngineCall {
 private:
  static void handle_signals() {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }

  nb::gil_scoped_release without_gil_;
  InterruptionScope scope_{handle_signals};
};

}  // namespace tiercel::bindings
