#include "tiercel/model/parts/normalization.h"

namespace tiercel {

Normalization Normalization::over_hidden(ParameterTable& table, TensorId tensor,
                                         const NormConfig& config) {
  Normalization norm = Normalization(config, table.config().hidden,
                                     table.add_vector({{tensor, table.hidden()}}, {Axis::x}))
                           .split_on(table.grid(), Axis::y);
  if (config.kind == NormKind::layer) {
    tensor.bias = true;
    norm.bias_ = table.add_vector({{tensor, table.hidden()}}, {Axis::x});
  }
  return norm;
}

std::optional<Normalization> Normalization::over_hidden(ParameterTable& table, TensorId tensor,
                                                        const std::optional<NormConfig>& config) {
  if (!config) return {};
  return over_hidden(table, tensor, *config);
}

Normalization Normalization::over_heads(ParameterTable& table, TensorId tensor,
                                        const NormConfig& config) {
  TIERCEL_ASSERT(config.kind == NormKind::rms);
  const int64_t width = table.tensors()[tensor].shape.rows;
  return {config, width, table.add_vector({{tensor, {0, width}}}, {Axis::x, Axis::y}, Axis::x)};
}

Normalization Normalization::over_heads(int64_t head_dim, float epsilon) {
  return {{.epsilon = epsilon, .weight_offset = 1}, head_dim, {}};
}

Normalization Normalization::across_heads(ParameterTable& table, TensorId tensor,
                                          const NormConfig& config, Range own) {
  TIERCEL_ASSERT(config.kind == NormKind::rms);
  return Normalization(config, table.tensors()[tensor].shape.rows,
                       table.add_vector({{tensor, own}}, {Axis::y}))
      .split_on(table.grid(), Axis::x);
}

Normalization Normalization::over_runs(ParameterTable& table, TensorId tensor,
                                       const NormConfig& config) {
  TIERCEL_ASSERT(config.kind == NormKind::rms);
  const int64_t width = table.tensors()[tensor].shape.rows;
  return {config, width, table.add_vector({{tensor, {0, width}}}, {Axis::x, Axis::y})};
}

Normalization Normalization::split_on(const Grid& grid, Axis axis) && {
  if (grid.size(axis) > 1) split_on_ = axis;
  return *this;
}

Value Normalization::weight(const Pass& pass) const {
  if (weight_) return pass.parameters.weights(*weight_);
  const Value zeros = pass.program.temporary(DType::f32, 1, settings_.width);
  pass.program.zero(zeros);
  return zeros;
}

Normalized Normalization::forward(const Pass& pass, Value x) const {
  Program& program = pass.program;
  const Value weight = this->weight(pass);
  const Value bias = bias_ ? pass.parameters.weights(*bias_) : Value{};
  Value sums;
  if (split_on_) {
    sums = program.temporary_like(x, DType::f32, 2);
    program.compute(
        {"norm sums"},
        [settings = settings_](Backend& backend, Tensor x, Tensor weight, Tensor sums) {
          backend.norm_sums(settings.with(x, weight, {}, sums));
        },
        in(x), in(weight), out(sums));
    program.all_reduce("sum norm statistics", *split_on_, sums);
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
  const Value weight = this->weight(pass);
  Value sums;
  if (split_on_) {
    sums = program.temporary_like(x, DType::f32, 2);
    program.compute(
        {"norm gradient sums"},
        [settings = settings_](Backend& backend, Tensor x, Tensor weight, Tensor stats, Tensor dy,
                               Tensor sums) {
          backend.norm_backward_sums(settings.with(x, weight, stats, sums), dy);
        },
        in(x), in(weight), in(stats), in(dy), out(sums));
    program.all_reduce("sum norm gradient statistics", *split_on_, sums);
  }
  const Value dweight = weight_ ? pass.parameters.gradient(*weight_) : Value{};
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
  if (weight_) pass.parameters.finish(*weight_);
  if (bias_) pass.parameters.finish(*bias_);
}

}  // namespace tiercel
