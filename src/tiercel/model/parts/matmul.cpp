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
  Product own = product;
  if (product.groups.share < 1) {
    const Extent* rows = program.share_of_rows(product.a, product.groups.share);
    own.a.used_rows = rows;
    if (product.transpose_a) {
      own.b.used_rows = rows;
    } else {
      own.c.used_rows = rows;
      if (own.addend) own.addend.used_rows = rows;
    }
  }
  program.compute(
      work,
      [with](Backend& backend, Tensor a, Tensor b, Tensor bias, Tensor addend, Tensor c,
             Tensor offsets) {
        if (a.rows == 0) return backend.zero(c);
        backend.grouped_matmul({with(a, b, bias, addend, c), offsets});
      },
      in(own.a), in(own.b), in(own.bias), in(own.addend), writes_all ? out(own.c) : inout(own.c),
      in(own.groups.offsets));
}

}  // namespace tiercel
