#include "tiercel/model/blocks/residual_block.h"

#include "tiercel/model/parts/elementwise.h"

namespace tiercel {
namespace {

std::optional<Normalization> optional_norm(ParameterTable& table, TensorId tensor,
                                           const std::optional<NormConfig>& config) {
  if (!config) return {};
  return Normalization::over_hidden(table, tensor, *config);
}

}  // namespace

ResidualBlock::ResidualBlock(Assembly& assembly, const BlockConfig& config, int layer)
    : norm_before_(optional_norm(assembly.parameters, {config.body->norm_roles().before, layer},
                                 config.norm_before)),
      body_(config.body->build(assembly, layer)),
      norm_after_(optional_norm(assembly.parameters, {config.body->norm_roles().after, layer},
                                config.norm_after)),
      scale_(config.scale) {}

void ResidualBlock::prepare(const Pass& pass, const MicroBatch& batch, Activations& saved) const {
  if (!saved.normalized.y) {
    saved.normalized = norm_before_ ? norm_before_->forward(pass, saved.input)
                                    : Normalized{pass.program.converted(saved.input, pass.dtype)};
  }
  body_->prepare(pass, batch, saved.normalized.y, saved.body);
}

Value ResidualBlock::normalized_output(const Pass& pass, Activations& saved) const {
  const Value output = body_->output(pass, saved.body, {});
  if (!norm_after_) return output;
  const Normalized normalized = norm_after_->forward(pass, output);
  saved.output = output;
  saved.output_stats = normalized.stats;
  return normalized.y;
}

Value ResidualBlock::sum_with_input(const Pass& pass, Activations& saved) const {
  if (!norm_after_ && scale_ == 1) return body_->output(pass, saved.body, saved.input);
  const Value sum = scaled(pass.program, normalized_output(pass, saved), scale_, DType::f32);
  add_residual(pass.program, saved.input, sum);
  return sum;
}

Value ResidualBlock::forward(const Pass& pass, const MicroBatch& batch, Value x, Keep keep,
                             Activations& saved) const {
  saved = {.input = x};
  prepare(pass, batch, saved);
  const Value y = sum_with_input(pass, saved);
  if (keep == Keep::input) saved = {.input = x};
  if (keep == Keep::projections) {
    saved.normalized = {};
    body_->forget_cheap(saved.body);
  }
  return y;
}

void ResidualBlock::backward(const Pass& pass, const MicroBatch& batch, Activations saved,
                             Value dhidden) const {
  Program& program = pass.program;
  program.set_phase(Phase::recompute);
  prepare(pass, batch, saved);
  if (norm_after_ && !saved.output) normalized_output(pass, saved);
  program.set_phase(Phase::backward);
  Value dy = scaled(program, dhidden, scale_, pass.dtype);
  if (norm_after_) {
    const Value doutput = program.temporary_like(dy, pass.dtype, dy.cols);
    norm_after_->backward(pass, batch, saved.output, saved.output_stats, dy, doutput);
    dy = doutput;
  }
  const Value dx = body_->backward(pass, batch, saved.normalized.y, saved.body, dy);
  if (norm_before_) {
    norm_before_->backward(pass, batch, saved.input, saved.normalized.stats, dx, dhidden, dhidden);
  } else {
    add_residual(program, program.converted(dx, DType::f32), dhidden);
  }
}

}  // namespace tiercel
