#pragma once

#include "tiercel/program/program.h"

namespace tiercel {

/// factor · x in `dtype`. It is `x` itself where that would change nothing.
inline Value scaled(Program& program, Value x, float factor, DType dtype) {
  if (factor == 1) return program.converted(x, dtype);
  const Value y = program.temporary_like(x, dtype, x.cols);
  program.compute(
      {"scale"}, [factor](Backend& backend, Tensor x, Tensor y) { backend.scale(x, factor, y); },
      in(x), out(y));
  return y;
}

/// `target` is f32.
inline void add_residual(Program& program, Value source, Value target) {
  source = program.converted(source, DType::f32);
  program.compute(
      {"add residual"}, [](Backend& backend, Tensor from, Tensor to) { backend.add(from, to); },
      in(source), inout(target));
}

/// Adds the sum of each column to the f32 row `sums`.
inline void add_column_sums(Program& program, const char* name, Value source, Value sums) {
  program.compute(
      {name},
      [](Backend& backend, Tensor source, Tensor sums) { backend.add_column_sums(source, sums); },
      in(source), inout(sums));
}

}  // namespace tiercel
