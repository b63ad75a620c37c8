#include "tiercel/model/parts/matmul.h"

namespace tiercel {

void multiply(Program& program, const char* name, const Product& product) {
  const int64_t products =
      product.a.expected_rows() * product.a.expected_cols() * product.c.expected_cols();
  // A sum over no tokens still has to be written, unless it would only be added.
  const bool writes_zeros = product.transpose_a && !product.addend;
  const Work work{name, 2.0 * static_cast<double>(products) * product.groups.share, writes_zeros};
  const auto with = [transpose_a = product.transpose_a, transpose_b = product.transpose_b,
                     scale = product.scale](Tensor a, Tensor b, Tensor bias, Tensor addend,
                                            Tensor c) {
    return Matmul{a, b, c, transpose_a, transpose_b, bias, addend, scale};
  };
  if (!product.groups.offsets) {
    return program.compute(
        work,
        [with](Backend& backend, Tensor a, Tensor b, Tensor bias, Tensor addend, Tensor c) {
          if (a.rows == 0) return backend.zero(c);
          backend.matmul(with(a, b, bias, addend, c));
        },
        in(product.a), in(product.b), in(product.bias), in(product.addend), out(product.c));
  }
  // The rows of other experts have to survive.
  const bool writes_all = product.transpose_a || product.groups.share == 1;
  program.compute(
      work,
      [with](Backend& backend, Tensor a, Tensor b, Tensor bias, Tensor addend, Tensor c,
             Tensor offsets) {
        if (a.rows == 0) return backend.zero(c);
        backend.grouped_matmul({with(a, b, bias, addend, c), offsets});
      },
      in(product.a), in(product.b), in(product.bias), in(product.addend),
      writes_all ? out(product.c) : inout(product.c), in(product.groups.offsets));
}

}  // namespace tiercel
