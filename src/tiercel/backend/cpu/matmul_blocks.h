#pragma once

#include "tiercel/backend/cpu/matmul_plan.h"

namespace tiercel::cpu {

/// The scratch words that each thread needs for any plan.
int64_t matmul_scratch_words();

/// One task of a matmul.
struct MatmulBlock {
  const Matmul& operands;
  const MatmulPlan& plan;
  Range rows;
  Range cols;
  int64_t depth = 0;
  float* scratch = nullptr;
};

void multiply_in_panels(const MatmulBlock& block);

}  // namespace tiercel::cpu
