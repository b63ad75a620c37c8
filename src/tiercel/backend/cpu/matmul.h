#pragma once

#include <cstdint>

#include "tiercel/backend/cpu/blocks.h"
#include "tiercel/backend/cpu/matmul_plan.h"

namespace tiercel::cpu {

/// The scratch words that each thread needs for any matmul.
int64_t matmul_scratch_words(Arithmetic arithmetic);

void check_shapes(const Matmul& operands);

/// The matmul that gives just this block of the result.
Matmul block_of(const Matmul& operands, const MatmulPart& part);

/// Multiplies a block that a plan has cut, on the calling thread. `next` is what that thread will
/// probably do afterwards, or has no rows.
void multiply_block(const Matmul& block, const Matmul& next, Arithmetic arithmetic, float* scratch);

}  // namespace tiercel::cpu
