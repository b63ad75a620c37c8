#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "engine_call.h"
#include "options.h"
#include "python_observer.h"
#include "tiercel/engine/evaluation.h"
#include "tiercel/engine/generation.h"

namespace tiercel::bindings {
namespace {

std::pair<InferenceOptions, GenerationOptions> read_generation(const nb::dict& values) {
  auto options = read_options<InferenceOptions, GenerationOptions>(values);
  // A limit on what is drawn from asks for drawing.
  if (!values.contains("temperature") && (values.contains("top_k") || values.contains("top_p"))) {
    options.second.sampling.temperature = kDrawingTemperature;
  }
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
    const auto [options, data] = read_options<InferenceOptions, RowOptions>(values);
    const EngineCall call;
    check_evaluation(options, data, ranks);
  });

  module.def(
      "evaluate",
      [](const nb::dict& values, nb::handle listener, Communicator* job) {
        const auto [options, data] = read_options<InferenceOptions, RowOptions>(values);
        PythonObserver observer(listener);
        const EngineCall call;
        const auto alone = make_single_process();
        observer.evaluated(evaluate(options, {job != nullptr ? *job : *alone, observer}, data));
      },
      nb::arg("options"), nb::arg("observer"), nb::arg("job") = nb::none());

  module.def("check_generation", [](const nb::dict& values, const std::vector<TokenIds>& prompts) {
    const auto [options, generation] = read_generation(values);
    check_generation(options, generation, prompts);
  });

  module.def("least_for_generation", [](const nb::dict& values, const JobOutline& outline) {
    const auto [options, generation] = read_generation(values);
    return least_for_generation(options, generation, 1, outline.longest_whole);
  });

  module.def("generate", [](const nb::dict& values, const std::vector<TokenIds>& prompts,
                            nb::handle listener, nb::handle on_token) {
    auto [options, generation] = read_generation(values);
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
