#pragma once

#include "tiercel/backend/cpu/blocks.h"
#include "tiercel/backend/operations.h"

namespace tiercel::cpu {

/// The largest blocks: with their share of the result they fill about 1 MiB of cache.
inline constexpr int64_t kMostDepthWords = 384;
inline constexpr int64_t kMostBlockColumns = 384;
inline constexpr int64_t kMostPanelBlockRows = 1056;
/// The rows of the left operand that are packed at a time for panels.
inline constexpr int64_t kStripRows = 96;

struct MatmulShape {
  static MatmulShape of(const Matmul& operands) {
    return {operands.a.dtype,     operands.transpose_a,
            operands.transpose_b, operands.c.rows,
            operands.c.cols,      operands.transpose_a ? operands.a.rows : operands.a.cols};
  }

  DType dtype = DType::f32;
  bool transpose_a = false;
  bool transpose_b = false;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t depth = 0;
};

/// Each block of the result is a task, which sums over the depth a block at a time.
struct MatmulPlan {
  Arithmetic arithmetic = Arithmetic::fp32;
  int64_t block_rows = 0;
  int64_t block_cols = 0;
  int64_t block_depth = 0;  ///< In values.
};

MatmulPlan plan_matmul(const MatmulShape& shape, Arithmetic arithmetic, int threads);

/// Into how many tasks, by rows, each of the last blocks is cut, so that threads of unequal speed
/// finish together. That changes no sum.
int64_t last_block_pieces(const MatmulPlan& plan, int threads);

}  // namespace tiercel::cpu
