#include "tiercel/model/blocks/branch.h"

#include "tiercel/model/parts/elementwise.h"

namespace tiercel {

Branch::Branch(Assembly& assembly, const BlockConfig& config, int layer)
    : norm_before_(Normalization::over_hidden(
          assembly.parameters, {config.body->norm_roles().before, layer}, config.norm_before)),
      body_(config.body->build(assembly, layer)),
      norm_after_(Normalization::over_hidden(
          assembly.parameters, {config.body->norm_roles().after, layer}, config.norm_after)),
      scale_(config.scale) {}

void Branch::prepare(const Pass& pass, const MicroBatch& batch, Value x, Saved& saved) const {
  if (!saved.normalized.y) {
    saved.normalized = norm_before_ ? norm_before_->forward(pass, x)
                                    : Normalized{pass.program.converted(x, pass.dtype)};
  }
  body_->prepare(pass, batch, saved.normalized.y, saved.body);
}

Value Branch::normalized_output(const Pass& pass, Saved& saved) const {
  const Value output = body_->output(pass, saved.body, {});
  if (!norm_after_) return output;
  const Normalized normalized = norm_after_->forward(pass, output);
  saved.output = output;
  saved.output_stats = normalized.stats;
  return normalized.y;
}

Value Branch::forward(const Pass& pass, const MicroBatch& batch, Value x, Value residual,
                      Saved& saved) const {
  prepare(pass, batch, x, saved);
  if (!norm_after_ && scale_ == 1) return body_->output(pass, saved.body, residual);
  const Value sum = scaled(pass.program, normalized_output(pass, saved), scale_, DType::f32);
  add_residual(pass.program, residual, sum);
  return sum;
}

void Branch::forget_cheap(Saved& saved) const {
  saved.normalized = {};
  body_->forget_cheap(saved.body);
}

Value Branch::backward_to_norm(const Pass& pass, const MicroBatch& batch, Value x, Saved& saved,
                               Value dresult) const {
  Program& program = pass.program;
  program.set_phase(Phase::recompute);
  prepare(pass, batch, x, saved);
  if (norm_after_ && !saved.output) normalized_output(pass, saved);
  program.set_phase(Phase::backward);
  Value dy = scaled(program, dresult, scale_, pass.dtype);
  if (norm_after_) {
    const Value doutput = program.temporary_like(dy, pass.dtype, dy.cols);
    norm_after_->backward(pass, batch, saved.output, saved.output_stats, dy, doutput);
    dy = doutput;
  }
  return body_->backward(pass, batch, saved.normalized.y, saved.body, dy);
}

void Branch::add_input_gradient(const Pass& pass, const MicroBatch& batch, Value x,
                                const Saved& saved, Value dnormalized, Value dx) const {
  if (norm_before_) {
    norm_before_->backward(pass, batch, x, saved.normalized.stats, dnormalized, dx, dx);
  } else {
    add_residual(pass.program, dnormalized, dx);
  }
}

}  // namespace tiercel
