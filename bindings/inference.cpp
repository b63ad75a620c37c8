#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "engine_call.h"
#include "python_observer.h"
#include "tiercel/engine/evaluation.h"
#include "tiercel/engine/generation.h"
#include "tiercel/job/settings.h"

namespace tiercel::bindings {
namespace {

GenerationOptions read_generation_options(const nb::dict& values) {
  GenerationOptions options;
  read_option(values, "max_tokens", options.max_tokens);
  read_option(values, "stop_ids", options.stop_ids);
  // A limit on what is drawn from asks for drawing.
  if (values.contains("top_k") || values.contains("top_p")) options.sampling.temperature = 1;
  read_option(values, "temperature", options.sampling.temperature);
  read_option(values, "top_k", options.sampling.top_k);
  read_option(values, "top_p", options.sampling.top_p);
  return options;
}

}  // namespace

void bind_inference(nb::module_& module) {
  nb::class_<Evaluation>(module, "Evaluation")
      .def_ro("loss", &Evaluation::loss)
      .def_ro("tokens", &Evaluation::tokens)
      .def_ro("target_tokens", &Evaluation::target_tokens)
      .def_ro("seconds", &Evaluation::seconds);

  module.def("check_evaluation", [](const nb::dict& values, int ranks) {
    const TrainOptions options = read_train_options(values);
    const EngineCall call;
    const BatchOptions rows = resolve_scoring_settings(options, ranks).batches;
    if (options.tokens.empty()) return;
    open_batches(options.tokens, one_pass(rows, rows.holdout > 0 ? Side::held_out : Side::training),
                 {});
  });

  module.def(
      "evaluate",
      [](const nb::dict& values, nb::handle listener, Communicator* job) {
        const TrainOptions options = read_train_options(values);
        PythonObserver observer(listener);
        const EngineCall call;
        const auto alone = make_single_process();
        observer.evaluated(evaluate(options, {job != nullptr ? *job : *alone, observer}));
      },
      nb::arg("options"), nb::arg("observer"), nb::arg("job") = nb::none());

  module.def("check_generation", [](const nb::dict& values, const std::vector<TokenIds>& prompts) {
    check_generation(read_train_options(values), read_generation_options(values), prompts);
  });

  module.def("least_for_generation", [](const nb::dict& values, const JobOutline& outline) {
    return least_for_generation(read_train_options(values), read_generation_options(values), 1,
                                outline.longest_whole);
  });

  module.def("generate", [](const nb::dict& values, const std::vector<TokenIds>& prompts,
                            nb::handle listener, nb::handle on_token) {
    const TrainOptions options = read_train_options(values);
    GenerationOptions generation = read_generation_options(values);
    generation.on_token = [on_token](int64_t prompt, int32_t token) {
      const nb::gil_scoped_acquire gil;
      return nb::cast<bool>(on_token(prompt, token));
    };
    PythonObserver observer(listener);
    const EngineCall call;
    return generate(options, {*make_single_process(), observer}, generation, prompts);
  });
}

}  // namespace tiercel::bindings
