#pragma once

#include "tiercel/program/program.h"

namespace tiercel {

/// f(x), times the optional `multiplier`.
inline Value activated(Program& program, ActivationKind kind, Value x, Value multiplier,
                       Clamping clamping = {}) {
  const Value y = program.temporary_like(x, x.dtype, x.cols);
  program.compute(
      {"activation"},
      [kind, clamping](Backend& backend, Tensor x, Tensor multiplier, Tensor y) {
        backend.activate({kind, x, multiplier, clamping}, y);
      },
      in(x), in(multiplier), out(y));
  return y;
}

/// Overwrites `x` and `multiplier` with their gradients.
inline void activate_backward(Program& program, ActivationKind kind, Value x, Value multiplier,
                              Value dy, Clamping clamping = {}) {
  program.compute(
      {"activation gradient"},
      [kind, clamping](Backend& backend, Tensor x, Tensor multiplier, Tensor dy) {
        backend.activate_backward({kind, x, multiplier, clamping}, dy);
      },
      inout(x), inout(multiplier), in(dy));
}

}  // namespace tiercel
