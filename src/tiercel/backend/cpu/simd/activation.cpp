#include "tiercel/backend/cpu/simd/targets.h"

#include <cstdint>

#include "tiercel/backend/cpu/row_groups.h"
#include "tiercel/core/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tiercel/backend/cpu/simd/activation.cpp"
#include <hwy/foreach_target.h>

#include "tiercel/backend/cpu/simd/activation-inl.h"
#include "tiercel/backend/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tiercel::cpu::HWY_NAMESPACE {
namespace {

void activate_row(const Activation& operands, Tensor y, int64_t row) {
  const ActivationKind kind = operands.kind;
  const Row x(operands.x, row);
  const Row multiplier(operands.multiplier, row);
  const Row out(y, row);
  for_vectors(y.cols, [&](int64_t index, int64_t count) TIERCEL_VECTOR_LAMBDA {
    Floats value = apply(kind, x.load(index, count)).value;
    if (multiplier) value *= multiplier.load(index, count);
    out.store(value, index, count);
  });
}

void activate_row_backward(const Activation& operands, Tensor dy, int64_t row) {
  const ActivationKind kind = operands.kind;
  const Row x(operands.x, row);
  const Row multiplier(operands.multiplier, row);
  const Row incoming(dy, row);
  for_vectors(dy.cols, [&](int64_t index, int64_t count) TIERCEL_VECTOR_LAMBDA {
    const Activated activated = apply(kind, x.load(index, count));
    const Floats gradient = incoming.load(index, count);
    Floats dx = gradient * activated.slope;
    if (multiplier) {
      dx *= multiplier.load(index, count);
      multiplier.store(gradient * activated.value, index, count);
    }
    x.store(dx, index, count);
  });
}

/// Not Min and Max, which may drop a NaN.
HWY_INLINE Floats at_most(Floats x, Floats limit) { return hn::IfThenElse(x > limit, limit, x); }

HWY_INLINE Activated clamped_gate(Clamping clamping, Floats x) {
  const Floats gate = at_most(x, splat(clamping.limit));
  return gated_by_sigmoid(gate, gate * splat(clamping.slope), splat(clamping.slope));
}

HWY_INLINE Floats clamped_factor(Clamping clamping, Floats multiplier) {
  return hn::CopySign(at_most(hn::Abs(multiplier), splat(clamping.limit)), multiplier) + splat(1);
}

void activate_clamped_row(const Activation& operands, Tensor y, int64_t row) {
  const Clamping clamping = operands.clamping;
  const Row x(operands.x, row);
  const Row multiplier(operands.multiplier, row);
  const Row out(y, row);
  for_vectors(y.cols, [&](int64_t index, int64_t count) TIERCEL_VECTOR_LAMBDA {
    const Floats factor = clamped_factor(clamping, multiplier.load(index, count));
    out.store(clamped_gate(clamping, x.load(index, count)).value * factor, index, count);
  });
}

void activate_clamped_row_backward(const Activation& operands, Tensor dy, int64_t row) {
  const Clamping clamping = operands.clamping;
  const Row x(operands.x, row);
  const Row multiplier(operands.multiplier, row);
  const Row incoming(dy, row);
  for_vectors(dy.cols, [&](int64_t index, int64_t count) TIERCEL_VECTOR_LAMBDA {
    const Floats limit = splat(clamping.limit);
    const Floats gate = x.load(index, count);
    const Floats other = multiplier.load(index, count);
    const Floats gradient = incoming.load(index, count);
    const Activated activated = clamped_gate(clamping, gate);
    const Floats dx = gradient * activated.slope * clamped_factor(clamping, other);
    x.store(hn::IfThenZeroElse(gate > limit, dx), index, count);
    multiplier.store(hn::IfThenZeroElse(hn::Abs(other) > limit, gradient * activated.value), index,
                     count);
  });
}

template <auto kRowKernel>
void for_rows(Workers& workers, const Activation& operands, Tensor other) {
  workers.for_parts(counted_rows(operands.row_count, other.rows), other.cols,
                    [&](Range rows, float* /*scratch*/) {
                      for (int64_t row = rows.begin; row < rows.end; ++row)
                        kRowKernel(operands, other, row);
                    });
}

void activate(Workers& workers, const Activation& operands, Tensor y) {
  TIERCEL_ASSERT(operands.multiplier || !operands.clamping);
  if (operands.clamping) return for_rows<activate_clamped_row>(workers, operands, y);
  for_rows<activate_row>(workers, operands, y);
}

void activate_backward(Workers& workers, const Activation& operands, Tensor dy) {
  TIERCEL_ASSERT(operands.multiplier || !operands.clamping);
  if (operands.clamping) return for_rows<activate_clamped_row_backward>(workers, operands, dy);
  for_rows<activate_row_backward>(workers, operands, dy);
}

}  // namespace
}  // namespace tiercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
TIERCEL_EXPORT_OPERATION(activate, (const Activation& operands, Tensor y), (operands, y))
TIERCEL_EXPORT_OPERATION(activate_backward, (const Activation& operands, Tensor dy), (operands, dy))
#endif
