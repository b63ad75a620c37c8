#include "tiercel/audit/audit.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "engine_call.h"
#include "python_observer.h"
#include "tiercel/audit/paced.h"
#include "tiercel/audit/planting.h"

namespace tiercel::bindings {
namespace {

AuditOptions read_audit_options(const nb::dict& values) {
  AuditOptions options;
  read_option(values, "data_tokens", options.data.tokens);
  read_option(values, "data_files", options.data.files);
  read_option(values, "control_tokens", options.control.tokens);
  read_option(values, "control_files", options.control.files);
  read_option(values, "base", options.base);
  read_option(values, "base_adapter", options.base_adapter);
  read_option(values, "canary_file", options.canaries);
  read_option(values, "suffix", options.suffix_tokens);
  read_option(values, "sample", options.sample);
  read_option(values, "max_extracted", options.max_extracted);
  read_option(values, "tokenizer", options.tokenizer);
  read_option(values, "text_of", options.text_of);
  read_option(values, "start_tokens", options.start_tokens);
  read_option(values, "stop_ids", options.stop_ids);
  read_option(values, "listing", options.listing);
  read_option(values, "scratch", options.scratch);
  read_option(values, "fetch_weights", options.fetch_weights);
  return options;
}

Planting read_planting(const nb::dict& values) {
  Planting planting;
  read_option(values, "canaries", planting.count);
  read_option(values, "canary_repeats", planting.repeats);
  read_option(values, "tokenizer", planting.format.tokenizer);
  read_option(values, "prefix", planting.format.prefix);
  read_option(values, "digits", planting.format.digits);
  read_option(values, "ending", planting.ending);
  read_option(values, "canary_key", planting.key);
  read_option(values, "planted_tokens", planting.tokens);
  read_option(values, "held_out_tokens", planting.held_out_tokens);
  return planting;
}

}  // namespace

void bind_audit(nb::module_& module) {
  module.attr("audit_bytes_per_record") = kAuditBytesPerRecord;

  module.def("check_audit", [](const nb::dict& values) {
    check_audit(read_train_options(values), read_audit_options(values));
  });

  module.def("least_for_audit", [](const nb::dict& values, const JobOutline& outline) {
    return least_for_audit(read_train_options(values), read_audit_options(values), outline);
  });

  module.def("audit", [](const nb::dict& values, nb::handle listener) {
    const TrainOptions options = read_train_options(values);
    const AuditOptions audit_options = read_audit_options(values);
    PythonObserver observer(listener);
    const EngineCall call;
    return audit(options, {*make_single_process(), observer}, audit_options);
  });

  module.def("plant_canaries", [](const nb::dict& values, const Progress& progress) {
    return plant_canaries(read_train_options(values), read_planting(values), paced(progress))
        .json();
  });
}

}  // namespace tiercel::bindings
