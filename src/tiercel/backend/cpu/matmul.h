#pragma once

#include "tiercel/backend/cpu/blocks.h"
#include "tiercel/backend/cpu/workers.h"
#include "tiercel/backend/operations.h"

namespace tiercel::cpu {

/// The scratch words that each thread needs for any matmul.
int64_t matmul_scratch_words(Arithmetic arithmetic);

/// Runs a matmul of any size, an empty one too, in a fixed amount of memory.
void matmul(Workers& workers, Arithmetic arithmetic, const Matmul& operands);

}  // namespace tiercel::cpu
