#pragma once

#include "tiercel/backend/cpu/blocks.h"
#include "tiercel/backend/operations.h"

// The few rows of decoding, or of a seldom chosen expert, cannot repay bringing a large block of
// weights to the second-level cache. So they stay there themselves, and the weights pass by in the
// order of memory, a panel at a time. The steps are those of any block, and so are the bits.

namespace tiercel::cpu {

/// Whether the block has few enough rows, and the layout of a forward pass.
bool has_few_rows(const Matmul& block, Arithmetic arithmetic);

/// Like `multiply_block`, for such a block.
void multiply_few_rows(const Matmul& block, const Matmul& next, Arithmetic arithmetic,
                       float* scratch);

}  // namespace tiercel::cpu
