#pragma once

#include "tiercel/backend/cpu/blocks.h"

namespace tiercel::cpu {

/// Kernels::pack for pairs of bf16, which only CPUs with AVX-512 multiply. Column pairs are a right
/// operand, so their target has a multiple of kColumnMultiple columns.
void pack_pairs(Tensor source, bool transpose, Packing packing, const Block& target);

}  // namespace tiercel::cpu
