#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <mutex>

#include "bindings.h"
#include "tiercel/core/interruption.h"
#include "tiercel/core/outage.h"
#include "tiercel/optim/moments.h"
#include "tiercel/optim/offloaded/offloaded_adamw.h"
#include "tiercel/store/checksum.h"
#include "tiercel/store/path_spec.h"

namespace tiercel::bindings {
namespace {

/// A flat tensor that came by DLPack.
using FlatArray = nb::ndarray<nb::device::cpu, nb::ndim<1>, nb::c_contig>;

/// `_engine.pyi` names the members.
using StepEntry = std::tuple<int64_t, std::optional<std::pair<FlatArray, FlatArray>>, bool, int64_t,
                             uint64_t, std::tuple<double, double, double, double, double, float>>;

Tensor real_tensor_of(const FlatArray& array) {
  const nb::dlpack::dtype bfloat16{static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1};
  TIERCEL_ASSERT(array.dtype() == nb::dtype<float>() || array.dtype() == bfloat16);
  return Tensor::dense(array.data(), array.dtype() == bfloat16 ? DType::bf16 : DType::f32, 1,
                       static_cast<int64_t>(array.size()));
}

ParameterStep parameter_step_of(const StepEntry& entry) {
  const auto& [parameter, tensors, starts_afresh, step, seed, numbers] = entry;
  ParameterStep result{.parameter = parameter,
                       .starts_afresh = starts_afresh,
                       .update = {.step = step, .seed = seed}};
  AdamWUpdate& update = result.update;
  std::tie(update.learning_rate, update.beta1, update.beta2, update.epsilon, update.weight_decay,
           update.gradient_scale) = numbers;
  if (tensors) {
    update.weights = real_tensor_of(tensors->first);
    update.gradient = real_tensor_of(tensors->second);
  }
  return result;
}

class PythonStager final : public Stager {
 public:
  explicit PythonStager(nb::handle target) : target_(target) {}

  Run fetch(int64_t entry, Range values) override {
    const nb::gil_scoped_acquire gil;
    // Views of buffers that the Python object keeps.
    const auto [weights, gradient] = nb::cast<std::pair<FlatArray, FlatArray>>(
        target_.attr("fetch")(entry, values.begin, values.end), /*convert=*/false);
    return {real_tensor_of(weights), real_tensor_of(gradient)};
  }
  void put_back(int64_t entry, Range values) override {
    const nb::gil_scoped_acquire gil;
    target_.attr("put_back")(entry, values.begin, values.end);
  }

 private:
  nb::handle target_;
};

/// A part for which `source` returns None stays as it is.
OffloadedAdamW::PartVisit filled_from(nb::handle source) {
  return [source](int64_t index, StatePart part, Range entries, Tensor values) {
    const nb::gil_scoped_acquire gil;
    const nb::object run = source(index, part, entries.begin, entries.end);
    if (run.is_none()) return;
    const auto given = nb::cast<FlatArray>(run, /*convert=*/false);
    TIERCEL_ASSERT(std::cmp_equal(given.nbytes(), entries.size() * size_of(values.dtype)));
    std::memcpy(values.data, given.data(), given.nbytes());
  };
}

/// Python holds a lock around each call, and delivers the store's warnings after it.
class PythonAdamW {
 public:
  /// Work without the GIL. While the store waits for a path, `on_pause` runs, and may throw.
  class Call {
   public:
    explicit Call(PythonAdamW& self)
        : scope_([&self] {
            if (!self.optimizer.is_paused()) return;
            const nb::gil_scoped_acquire gil;
            if (!self.on_pause.is_none()) self.on_pause();
          }) {}

   private:
    nb::gil_scoped_release released_;
    InterruptionScope scope_;
  };

  PythonAdamW(int64_t memory_bytes, const std::vector<std::string>& paths, int host_ranks)
      : optimizer(memory_bytes, [this, paths, host_ranks] {
          const auto warn = [this](const std::string& message) {
            const std::scoped_lock lock(mutex_);
            warnings_.push_back(message);
          };
          return open_chunk_store({.paths = paths,
                                   .host_ranks = host_ranks,
                                   .warn = warn,
                                   .timeout_seconds = kDefaultStorageTimeoutSeconds});
        }) {}

  nb::list take_warnings() {
    const std::scoped_lock lock(mutex_);
    nb::list messages;
    for (const std::string& text : std::exchange(warnings_, {})) messages.append(to_python(text));
    return messages;
  }

  void step(const std::vector<StepEntry>& entries, nb::handle stager, int threads) {
    std::vector<ParameterStep> steps;
    steps.reserve(entries.size());
    for (const StepEntry& entry : entries) steps.push_back(parameter_step_of(entry));
    const Call call(*this);
    PythonStager python_stager(stager);
    optimizer.step(steps, threads, python_stager);
  }

  void inspect(const std::vector<int64_t>& parameters, nb::handle sink) {
    const Call call(*this);
    optimizer.inspect(parameters, [&](int64_t index, StatePart part, Range entries, Tensor values) {
      const nb::gil_scoped_acquire gil;
      const int64_t width = size_of(values.dtype);
      // A copy, since a traceback could keep a view for longer than the chunk stays.
      sink(index, part, entries.begin * width, nb::bytes(values.data, entries.size() * width));
    });
  }

  void modify(const std::vector<int64_t>& parameters, nb::handle source) {
    const Call call(*this);
    optimizer.modify(parameters, filled_from(source));
  }

  void restore(const std::vector<OutsideParameter>& parameters, nb::handle source) {
    const Call call(*this);
    optimizer.restore(parameters, filled_from(source));
  }

 private:
  std::mutex mutex_;
  std::vector<std::string> warnings_;

 public:
  nb::object on_pause = nb::none();
  OffloadedAdamW optimizer;  ///< Last, because its store may warn until it is closed.
};

MomentFormat moment_format(std::string_view word) {
  return meaning_of(kMomentFormats, word).value();
}

void bind_moments(nb::module_& module) {
  module.def("moments_of_parameter", [](std::string_view wanted, bool is_vector) {
    return word_for(kMomentFormats, moments_of_parameter(moment_format(wanted), is_vector));
  });
  module.def("has_moment_scales",
             [](std::string_view moments) { return has_moment_scales(moment_format(moments)); });
}

void bind_outside_parameter(nb::module_& module) {
  nb::enum_<StatePart>(module, "StatePart")
      .value("scales", StatePart::scales)
      .value("exp_avg", StatePart::first_moment)
      .value("exp_avg_sq", StatePart::second_moment)
      .value("remainder", StatePart::remainder)
      .value("fingerprints", StatePart::fingerprints);
  nb::enum_<DType>(module, "StateDType")
      .value("float32", DType::f32)
      .value("bfloat16", DType::bf16)
      .value("int16", DType::i16)
      .value("uint8", DType::u8);

  nb::class_<OutsideParameter>(module, "OutsideParameter")
      .def("__init__",
           [](OutsideParameter* self, int64_t size, DType dtype, std::string_view moments) {
             new (self) OutsideParameter{size, dtype, moment_format(moments)};
           })
      .def("dtype_of", &OutsideParameter::dtype_of)
      .def("entries_of", [](const OutsideParameter& parameter, StatePart part) {
        return parameter.entries_of(part, {0, parameter.size}).size();
      });
}

}  // namespace

void bind_optimizer(nb::module_& module) {
  using Released = nb::call_guard<nb::gil_scoped_release>;
  bind_moments(module);
  bind_outside_parameter(module);

  nb::class_<PythonAdamW>(module, "OffloadedAdamW")
      .def(nb::init<int64_t, const std::vector<std::string>&, int>())
      .def("open_store",
           [](PythonAdamW& self) {
             const PythonAdamW::Call call(self);
             self.optimizer.open_store();
           })
      .def(
          "close", [](PythonAdamW& self) { self.optimizer.close_store(); }, Released())
      .def_rw("on_pause", &PythonAdamW::on_pause, nb::arg().none())
      .def("staging_values",
           [](const PythonAdamW& self) { return self.optimizer.staging_values(); })
      .def("traffic",
           [](const PythonAdamW& self) {
             std::pair<int64_t, int64_t> bytes;
             for (const PathStatus& path : self.optimizer.paths()) {
               bytes = {bytes.first + path.bytes_read, bytes.second + path.bytes_written};
             }
             return bytes;
           })
      .def("take_warnings", &PythonAdamW::take_warnings)
      .def(
          "add",
          [](PythonAdamW& self, const std::vector<OutsideParameter>& parameters) {
            return self.optimizer.add(parameters);
          },
          Released())
      .def("step", &PythonAdamW::step, nb::arg().noconvert(), nb::arg(), nb::arg())
      .def("inspect", &PythonAdamW::inspect)
      .def("modify", &PythonAdamW::modify)
      .def("restore", &PythonAdamW::restore);

  module.def("offload_folder", [](std::string_view path) -> std::optional<std::string> {
    const PathSpec spec = parse_path_spec(path);
    return spec.is_s3() ? std::nullopt : std::optional(spec.location);
  });
  module.def(
      "tensor_checksum",
      [](const FlatArray& array) {
        const nb::gil_scoped_release released;
        return checksum({static_cast<const std::byte*>(array.data()), array.nbytes()});
      },
      nb::arg().noconvert());
}

}  // namespace tiercel::bindings
