#include "tiercel/model/parts/short_convolution.h"

#include <algorithm>

#include "tiercel/model/parts/counting_row.h"

namespace tiercel {

ShortConvolution::ShortConvolution(ParameterTable& table, CacheLayout& cache,
                                   const std::vector<TensorRows>& parts, ActivationKind activation)
    : activation_(activation),
      bias_(table.add_biases({parts})),
      weights_(table.add_filters(parts)),
      cache_slot_(add_slot(cache, {CacheSlot::Kind::window, table.all()[weights_].cols(),
                                   table.all()[weights_].rows()})) {}

Value ShortConvolution::forward(const Pass& pass, const MicroBatch& batch, Value x) const {
  const Value y = pass.program.temporary_like(x, pass.dtype, x.cols);
  if (pass.extends_cache) {
    extend_cache(pass, batch, x, y);
    return y;
  }
  if (pass.cache != nullptr) start_cache(pass, batch, x);
  const Value own_bias = bias(pass);
  pass.program.compute(
      {"convolution"},
      [activation = activation_](Backend& backend, Tensor x, Tensor weights, Tensor bias,
                                 Tensor positions, Tensor y) {
        backend.convolve({x, weights, bias, positions, activation}, y);
      },
      in(x), in(pass.parameters.weights(weights_)), in(own_bias), in(batch.positions), out(y));
  return y;
}

void ShortConvolution::backward(const Pass& pass, const MicroBatch& batch, Value x, Value dy,
                                Value dx) const {
  const Value own_bias = bias(pass);
  const Value weights = pass.parameters.weights(weights_);
  const Value dweights = pass.parameters.gradient(weights_);
  const Value dbias = bias_ ? pass.parameters.gradient(*bias_) : Value{};
  pass.program.compute(
      {"convolution gradient"},
      [activation = activation_](Backend& backend, Tensor x, Tensor weights, Tensor bias,
                                 Tensor positions, Tensor dy, Tensor dx, Tensor dweights,
                                 Tensor dbias) {
        backend.convolve_backward({x, weights, bias, positions, activation},
                                  {dy, dx, dweights, dbias});
      },
      in(x), in(weights), in(own_bias), in(batch.positions), inout(dy), out(dx), inout(dweights),
      inout(dbias));
  if (!batch.last) return;
  pass.parameters.finish(weights_);
  if (bias_) pass.parameters.finish(*bias_);
}

void ShortConvolution::start_cache(const Pass& pass, const MicroBatch& batch, Value x) const {
  for (const auto& sequence : pass.cache->sequences(pass, batch, cache_slot_)) {
    pass.program.compute(
        {"cache convolution"},
        [length = sequence.length](Backend& backend, Tensor x, Tensor window) {
          backend.zero(window);
          const Range last{-std::min(*length, window.rows - 1), 0};
          if (last.empty()) return;
          backend.copy(x.slice_rows(last.shifted(*length)),
                       window.slice_rows(last.shifted(window.rows - 1)));
        },
        in(x.slice_rows(sequence.tokens)), out(sequence.memory));
  }
}

void ShortConvolution::extend_cache(const Pass& pass, const MicroBatch& batch, Value x,
                                    Value y) const {
  Program& program = pass.program;
  const Value own_bias = bias(pass);
  const Value weights = pass.parameters.weights(weights_);
  const Value spare = program.temporary(pass.dtype, weights.cols, x.cols);
  const Value positions = counting_row(program, weights.cols);
  for (const auto& sequence : pass.cache->sequences(pass, batch, cache_slot_)) {
    program.compute(
        {"cached convolution"},
        [length = sequence.length, activation = activation_](
            Backend& backend, Tensor x, Tensor weights, Tensor bias, Tensor positions,
            Tensor window, Tensor spare, Tensor y) {
          if (*length == 0) return backend.zero(y);
          const Range earlier{0, window.rows - 1};
          const Range newest{earlier.end, window.rows};
          backend.copy(x, window.slice_rows(newest));
          backend.convolve({window, weights, bias, positions, activation}, spare);
          backend.copy(spare.slice_rows(newest), y);
          if (earlier.empty()) return;
          backend.copy(window, spare);
          backend.copy(spare.slice_rows(earlier.shifted(1)), window.slice_rows(earlier));
        },
        in(x.slice_rows(sequence.tokens)), in(weights), in(own_bias), in(positions),
        inout(sequence.memory), out(spare), out(y.slice_rows(sequence.tokens)));
  }
}

}  // namespace tiercel
