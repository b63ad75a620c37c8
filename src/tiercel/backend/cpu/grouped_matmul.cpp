#include "tiercel/backend/cpu/cpu_operations.h"
#include "tiercel/backend/cpu/row_groups.h"

namespace tiercel::cpu {

void grouped_matmul(Workers& workers, const GroupedMatmul& operands) {
  const Matmul& all = operands.product;
  const int64_t groups = operands.offsets.cols - 1;
  for (int64_t group = 0; group < groups; ++group) {
    const auto matrix = [&](Tensor stack) {
      return stack ? stack.slice_rows(even_part(stack.rows, groups, group)) : stack;
    };
    const Range own = rows_of_group(operands.offsets, group, all.a.rows);
    const auto rows = [&](Tensor tensor) { return tensor ? tensor.slice_rows(own) : tensor; };
    Matmul one = all;
    one.a = rows(all.a);
    one.b = all.transpose_a ? rows(all.b) : matrix(all.b);
    one.c = all.transpose_a ? matrix(all.c) : rows(all.c);
    one.addend = all.transpose_a ? matrix(all.addend) : rows(all.addend);
    one.bias = matrix(all.bias);
    matmul(workers, one);
  }
}

}  // namespace tiercel::cpu
