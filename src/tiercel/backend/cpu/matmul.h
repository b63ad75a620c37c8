#pragma once

#include <cstdint>

#include "tiercel/backend/cpu/blocks.h"

namespace tiercel::cpu {

/// The scratch words that each thread needs for any matmul.
int64_t matmul_scratch_words(Arithmetic arithmetic);

}  // namespace tiercel::cpu
