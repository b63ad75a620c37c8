#include "tiercel/model/parts/normalization.h"

namespace tiercel {

Normalization Normalization::over_hidden(ParameterTable& table, TensorId tensor,
                                         const NormConfig& config) {
  Normalization norm({config.kind, config.epsilon, table.config().hidden},
                     table.grid().size(Axis::y) > 1,
                     table.add_vector({{tensor, table.hidden()}}, {Axis::x}));
  if (config.kind == NormKind::layer) {
    tensor.bias = true;
    norm.bias_ = table.add_vector({{tensor, table.hidden()}}, {Axis::x});
  }
  return norm;
}

Normalization Normalization::over_heads(ParameterTable& table, TensorId tensor,
                                        const NormConfig& config) {
  TIERCEL_ASSERT(config.kind == NormKind::rms);
  const int64_t width = table.tensors()[tensor].shape.rows;
  return {{config.kind, config.epsilon, width},
          false,
          table.add_vector({{tensor, {0, width}}}, {Axis::x, Axis::y}, Axis::x)};
}

Normalized Normalization::forward(const Pass& pass, Value x) const {
  Program& program = pass.program;
  const Value weight = pass.parameters.weights(weight_);
  const Value bias = bias_ ? pass.parameters.weights(*bias_) : Value{};
  Value sums;
  if (split_) {
    sums = program.temporary_like(x, DType::f32, 2);
    program.compute(
        {"norm sums"},
        [settings = settings_](Backend& backend, Tensor x, Tensor weight, Tensor sums) {
          backend.norm_sums(settings.with(x, weight, {}, sums));
        },
        in(x), in(weight), out(sums));
    program.all_reduce("sum norm statistics", Axis::y, sums);
  }
  const Normalized result{program.temporary_like(x, pass.dtype, x.cols),
                          program.temporary_like(x, DType::f32, 2 * (x.cols / weight.cols))};
  program.compute(
      {"norm"},
      [settings = settings_](Backend& backend, Tensor x, Tensor weight, Tensor bias, Tensor sums,
                             Tensor stats, Tensor y) {
        backend.norm(settings.with(x, weight, stats, sums), bias, y);
      },
      in(x), in(weight), in(bias), in(sums), out(result.stats), out(result.y));
  return result;
}

void Normalization::backward(const Pass& pass, const MicroBatch& batch, Value x, Value stats,
                             Value dy, Value dx, Value addend) const {
  Program& program = pass.program;
  const Value weight = pass.parameters.weights(weight_);
  Value sums;
  if (split_) {
    sums = program.temporary_like(x, DType::f32, 2);
    program.compute(
        {"norm gradient sums"},
        [settings = settings_](Backend& backend, Tensor x, Tensor weight, Tensor stats, Tensor dy,
                               Tensor sums) {
          backend.norm_backward_sums(settings.with(x, weight, stats, sums), dy);
        },
        in(x), in(weight), in(stats), in(dy), out(sums));
    program.all_reduce("sum norm gradient statistics", Axis::y, sums);
  }
  const Value dweight = pass.parameters.gradient(weight_);
  const Value dbias = bias_ ? pass.parameters.gradient(*bias_) : Value{};
  program.compute(
      {"norm gradient"},
      [settings = settings_](Backend& backend, Tensor x, Tensor weight, Tensor stats, Tensor sums,
                             Tensor dy, Tensor addend, Tensor dx, Tensor dweight, Tensor dbias) {
        backend.norm_backward(settings.with(x, weight, stats, sums),
                              {dy, dx, addend, dweight, dbias});
      },
      in(x), in(weight), in(stats), in(sums), in(dy), in(addend), out(dx), inout(dweight),
      inout(dbias));
  if (!batch.last) return;
  pass.parameters.finish(weight_);
  if (bias_) pass.parameters.finish(*bias_);
}

}  // namespace tiercel
