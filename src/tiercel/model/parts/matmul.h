#pragma once

#include "tiercel/program/program.h"

namespace tiercel {

/// The operands of Matmul, as values.
struct Product {
  Value a;
  Value b;
  Value c;
  bool transpose_a = false;
  bool transpose_b = false;
  Value bias;
  Value addend;
  float scale = 1;
};

inline void multiply(Program& program, const char* name, const Product& product) {
  const Value& a = product.a;
  const int64_t depth = product.transpose_a ? a.expected_rows() : a.expected_cols();
  const int64_t results = product.c.expected_rows() * product.c.expected_cols();
  // A sum over no tokens still has to be written, unless it would only be added.
  const bool writes_zeros = product.transpose_a && !product.addend;
  program.compute(
      {name, 2.0 * static_cast<double>(results * depth), writes_zeros},
      [transpose_a = product.transpose_a, transpose_b = product.transpose_b, scale = product.scale](
          Backend& backend, Tensor a, Tensor b, Tensor bias, Tensor addend, Tensor c) {
        if (a.rows == 0) return backend.zero(c);
        backend.matmul({a, b, c, transpose_a, transpose_b, bias, addend, scale});
      },
      in(product.a), in(product.b), in(product.bias), in(product.addend), out(product.c));
}

}  // namespace tiercel
