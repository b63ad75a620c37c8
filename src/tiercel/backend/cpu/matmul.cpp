#include "tiercel/backend/cpu/matmul.h"

#include <algorithm>

#include "tiercel/backend/cpu/matmul_blocks.h"

namespace tiercel::cpu {

void matmul(Workers& workers, Arithmetic arithmetic, const Matmul& operands) {
  if (operands.c.size() == 0) return;
  workers.reserve(matmul_scratch_words());
  const MatmulShape shape = MatmulShape::of(operands);
  const MatmulPlan plan = plan_matmul(shape, arithmetic, workers.threads());
  const int64_t pieces = last_block_pieces(plan, workers.threads());
  const int64_t across = ceil_div(shape.cols, plan.block_cols);
  const int64_t blocks = ceil_div(shape.rows, plan.block_rows) * across;
  const int64_t whole = std::max<int64_t>(0, blocks - workers.threads());
  const int64_t piece_rows = round_up(ceil_div(plan.block_rows, pieces), kStripRows);
  workers.for_tasks(whole + (blocks - whole) * pieces, [&](int64_t task, float* scratch) {
    const int64_t index = task < whole ? task : whole + (task - whole) / pieces;
    Range rows = piece({0, shape.rows}, plan.block_rows, index / across);
    if (task >= whole) rows = piece(rows, piece_rows, (task - whole) % pieces);
    if (rows.empty()) return;
    multiply_in_panels({.operands = operands,
                        .plan = plan,
                        .rows = rows,
                        .cols = piece({0, shape.cols}, plan.block_cols, index % across),
                        .depth = shape.depth,
                        .scratch = scratch});
  });
}

}  // namespace tiercel::cpu
