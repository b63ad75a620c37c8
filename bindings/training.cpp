#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "engine_call.h"
#include "options.h"
#include "python_observer.h"
#include "tiercel/engine/export.h"
#include "tiercel/engine/merge.h"
#include "tiercel/engine/run/run_files.h"
#include "tiercel/engine/train.h"
#include "tiercel/job/untrained_rows.h"
#include "tiercel/model/weights/adapter_config.h"

namespace tiercel::bindings {
namespace {

void bind_plan(nb::module_& module) {
  nb::class_<StatePlacement>(module, "StatePlacement")
      .def_ro("name", &StatePlacement::name)
      .def_ro("device_bytes", &StatePlacement::device_bytes)
      .def_ro("memory_bytes", &StatePlacement::memory_bytes)
      .def_ro("storage_bytes", &StatePlacement::storage_bytes);

  nb::class_<S3Traffic>(module, "S3Traffic")
      .def_ro("write_bytes", &S3Traffic::write_bytes)
      .def_ro("write_requests", &S3Traffic::write_requests)
      .def_ro("read_bytes", &S3Traffic::read_bytes)
      .def_ro("read_requests", &S3Traffic::read_requests);

  nb::class_<PlannedPath>(module, "PlannedPath")
      .def_ro("s3", &PlannedPath::s3)
      .def_prop_ro("name", [](const PlannedPath& path) { return to_python(path.name); })
      .def_ro("read_bytes_per_second", &PlannedPath::read_bytes_per_second)
      .def_ro("write_bytes_per_second", &PlannedPath::write_bytes_per_second)
      .def_ro("share", &PlannedPath::share);

  nb::class_<RunPlan>(module, "RunPlan")
      .def_ro("family", &RunPlan::family)
      .def_ro("parameters", &RunPlan::parameters)
      .def_ro("active_parameters", &RunPlan::active_parameters)
      .def_ro("adapter_parameters", &RunPlan::adapter_parameters)
      .def_ro("steps", &RunPlan::steps)
      .def_ro("seq_len", &RunPlan::seq_len)
      .def_ro("batch_size", &RunPlan::batch_size)
      .def_ro("micro_batch", &RunPlan::micro_batch)
      .def_ro("group", &RunPlan::group)
      .def_ro("groups", &RunPlan::groups)
      .def_prop_ro("device", [](const RunPlan& plan) { return to_python(plan.device); })
      .def_ro("device_arena_bytes", &RunPlan::device_arena_bytes)
      .def_ro("threads", &RunPlan::threads)
      .def_ro("grid", &RunPlan::grid)
      .def_ro("experts", &RunPlan::experts)
      .def_ro("layers", &RunPlan::layers)
      .def_ro("recomputed_layers", &RunPlan::recomputed_layers)
      .def_ro("memory_budget_bytes", &RunPlan::memory_budget_bytes)
      .def_ro("peak_memory_bytes", &RunPlan::peak_memory_bytes)
      .def_ro("placement", &RunPlan::placement)
      .def_ro("paths", &RunPlan::paths)
      .def_ro("attention", &RunPlan::attention)
      .def_ro("router_loss", &RunPlan::router_loss)
      .def_ro("defaults", &RunPlan::defaults)
      .def_ro("default_reasons", &RunPlan::default_reasons)
      .def_ro("run_write_bytes", &RunPlan::run_write_bytes)
      .def_ro("step_seconds", &RunPlan::step_seconds);
}

void bind_metrics(nb::module_& module) {
  nb::class_<PathTraffic>(module, "PathTraffic")
      .def_prop_ro("name", [](const PathTraffic& path) { return to_python(path.name); })
      .def_ro("bytes_read", &PathTraffic::bytes_read)
      .def_ro("bytes_written", &PathTraffic::bytes_written);

  nb::class_<RouterMetrics>(module, "RouterMetrics")
      .def_ro("loss", &RouterMetrics::loss)
      .def_ro("busiest", &RouterMetrics::busiest)
      .def_ro("unused", &RouterMetrics::unused);

  nb::class_<StepMetrics>(module, "StepMetrics")
      .def_ro("step", &StepMetrics::step)
      .def_ro("loss", &StepMetrics::loss)
      .def_ro("tokens", &StepMetrics::tokens)
      .def_ro("seconds", &StepMetrics::seconds)
      .def_ro("paths", &StepMetrics::paths)
      .def_ro("routers", &StepMetrics::routers);
}

void bind_adapters(nb::module_& module) {
  module.def("base_of_adapter", [](const std::filesystem::path& adapter) {
    const BaseModel base = read_adapter_config(adapter).base;
    return nb::make_tuple(to_python(base.name), to_python(base.revision));
  });

  module.def(
      "choose_token_rows", [](const std::filesystem::path& model, bool has_weights,
                              const std::filesystem::path& tokens, const std::set<int64_t>& added,
                              const std::set<int64_t>& new_to_model, const Progress& progress) {
        return choose_token_rows(model, has_weights, tokens, {added, new_to_model}, progress);
      });

  module.def("merge", [](const nb::dict& values, nb::handle listener) {
    const auto options = read_options<MergeOptions>(values);
    PythonObserver observer(listener);
    const EngineCall call;
    merge_adapter(options, observer);
  });
}

void bind_checkpoints(nb::module_& module) {
  nb::class_<RunEnd>(module, "RunEnd")
      .def_ro("step", &RunEnd::step)
      .def_ro("loss", &RunEnd::loss)
      .def_ro("stop_request", &RunEnd::stop_request)
      .def_ro("out_of_time", &RunEnd::out_of_time)
      .def_ro("had_finished", &RunEnd::had_finished);

  module.def("export_checkpoint", [](const nb::dict& values, nb::handle listener) {
    const auto options = read_options<ExportOptions>(values);
    PythonObserver observer(listener);
    const EngineCall call;
    return export_checkpoint(options, observer);
  });
}

}  // namespace

void bind_training(nb::module_& module) {
  bind_checkpoints(module);
  bind_adapters(module);
  bind_plan(module);
  bind_metrics(module);

  module.def("check_training", [](const nb::dict& values, int ranks) {
    const auto options = read_options<TrainOptions>(values);
    const EngineCall call;
    check_training(options, ranks);
  });

  module.def("check_training_data", [](const nb::dict& values, int ranks) {
    const auto options = read_options<TrainOptions>(values);
    const EngineCall call;
    check_training_data(options, ranks);
  });

  module.def(
      "train",
      [](const nb::dict& values, nb::handle listener, Communicator* job) {
        const auto options = read_options<TrainOptions>(values);
        PythonObserver observer(listener);
        const EngineCall call;
        const auto alone = make_single_process();
        train(options, job != nullptr ? *job : *alone, observer);
      },
      nb::arg("options"), nb::arg("observer"), nb::arg("job") = nb::none());
}

}  // namespace tiercel::bindings
