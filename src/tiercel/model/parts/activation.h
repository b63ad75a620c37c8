#pragma once

#include "tiercel/program/program.h"

namespace tiercel {

/// f(x), times the optional `multiplier`.
inline Value activated(Program& program, ActivationKind kind, Value x, Value multiplier,
                       Clamping clamping = {}, Value row_count = {}) {
  const Value y = program.temporary_like(x, x.dtype, x.cols);
  program.compute(
      {"activation"},
      [kind, clamping](Backend& backend, Tensor x, Tensor multiplier, Tensor row_count, Tensor y) {
        backend.activate({kind, x, multiplier, clamping, row_count}, y);
      },
      in(x), in(multiplier), in(row_count), out(y));
  return y;
}

/// Overwrites `x` and `multiplier` with their gradients.
inline void activate_backward(Program& program, ActivationKind kind, Value x, Value multiplier,
                              Value dy, Clamping clamping = {}, Value row_count = {}) {
  program.compute(
      {"activation gradient"},
      [kind, clamping](Backend& backend, Tensor x, Tensor multiplier, Tensor row_count, Tensor dy) {
        backend.activate_backward({kind, x, multiplier, clamping, row_count}, dy);
      },
      inout(x), inout(multiplier), in(row_count), in(dy));
}

}  // namespace tiercel
