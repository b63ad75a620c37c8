#include "tiercel/model/blocks/shared_expert.h"

#include "tiercel/model/parts/activation.h"
#include "tiercel/model/parts/elementwise.h"
#include "tiercel/model/parts/routed_rows.h"

namespace tiercel {
namespace {

Value gated_copy(Program& program, Value x, Value gates, DType dtype) {
  const Value gated = program.temporary_like(x, dtype, x.cols);
  program.copy(x, gated);
  weigh_rows(program, gates, gated);
  return gated;
}

}  // namespace

SharedExpert::SharedExpert(Assembly& assembly, const MlpConfig& mlp, int layer)
    : mlp_(mlp.build(assembly, layer)) {
  const TensorId gate{kSharedGate, layer};
  if (!assembly.parameters.tensors().contains(gate)) return;
  gate_ = Linear::to_whole(assembly.parameters, {gate});
}

void SharedExpert::prepare(const Pass& pass, const MicroBatch& batch, Value x, Saved& saved) const {
  mlp_->prepare(pass, batch, x, saved.mlp);
  if (!gate_ || saved.gates) return;
  saved.ungated = mlp_->output(pass, saved.mlp, {});
  saved.gate_logits = gate_->forward_in_f32(pass, x);
  saved.gates = activated(pass.program, ActivationKind::sigmoid, saved.gate_logits, {});
}

Value SharedExpert::output(const Pass& pass, const Saved& saved, Value residual) const {
  if (!gate_) return mlp_->output(pass, saved.mlp, residual);
  const Value y =
      gated_copy(pass.program, saved.ungated, saved.gates, residual ? DType::f32 : pass.dtype);
  if (residual) add_residual(pass.program, residual, y);
  return y;
}

void SharedExpert::backward(const Pass& pass, const MicroBatch& batch, Value x, const Saved& saved,
                            Value dy, Value dx) const {
  Program& program = pass.program;
  if (gate_) {
    const Value dgates = row_products(program, saved.ungated, dy);
    program.all_reduce("sum gate gradients", Axis::y, dgates);
    activate_backward(program, ActivationKind::sigmoid, saved.gate_logits, {}, dgates);
    const Value dlogits = program.converted(saved.gate_logits, pass.dtype);
    add_residual(program, gate_->backward(pass, batch, x, dlogits), dx);
    dy = gated_copy(program, dy, saved.gates, pass.dtype);
  }
  add_residual(program, mlp_->backward(pass, batch, x, saved.mlp, dy), dx);
}

}  // namespace tiercel
