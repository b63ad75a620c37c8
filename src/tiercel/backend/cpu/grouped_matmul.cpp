#include "tiercel/backend/cpu/cpu_operations.h"
#include "tiercel/backend/cpu/grouped_plan.h"
#include "tiercel/backend/cpu/matmul.h"
#include "tiercel/core/error.h"

namespace tiercel::cpu {
namespace {

Matmul matmul_of_group(const GroupedMatmul& operands, int64_t group, Range own_rows) {
  const auto rows = [&](Tensor tensor) { return tensor ? tensor.slice_rows(own_rows) : tensor; };
  const auto matrix = [&](Tensor stack) {
    const int64_t height = stack.rows / (operands.offsets.cols - 1);
    return stack ? stack.slice_rows(Range{group, group + 1}.scaled(height)) : stack;
  };
  Matmul one = operands.product;
  one.a = rows(one.a);
  one.b = one.transpose_a ? rows(one.b) : matrix(one.b);
  one.c = one.transpose_a ? matrix(one.c) : rows(one.c);
  one.addend = one.transpose_a ? matrix(one.addend) : rows(one.addend);
  one.bias = matrix(one.bias);
  return one;
}

}  // namespace

/// Each group gets the same bits as from `matmul`.
void grouped_matmul(Workers& workers, const GroupedMatmul& operands) {
  const Matmul& all = operands.product;
  TIERCEL_ASSERT(operands.offsets.cols >= 2);
  TIERCEL_ASSERT(all.a.rows == (all.transpose_a ? all.b.rows : all.c.rows));
  check_shapes(matmul_of_group(operands, 0, {}));
  const Arithmetic arithmetic = workers.arithmetic_for(all.a.dtype);
  const GroupedPlan plan(operands, arithmetic, workers.threads());
  if (plan.tasks() == 0) return;
  const auto block = [&](int64_t task) {
    const GroupedPart part = plan.part(task);
    return block_of(matmul_of_group(operands, part.group, part.group_rows), part.block);
  };
  workers.reserve(matmul_scratch_words(arithmetic));
  workers.for_tasks(plan.tasks(), [&](int64_t task, float* scratch) {
    multiply_block(block(task), block(task + workers.threads()), arithmetic, scratch);
  });
}

}  // namespace tiercel::cpu
