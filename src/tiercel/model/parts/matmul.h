#pragma once

#include "tiercel/program/program.h"

namespace tiercel {

/// The rows of some experts, as in GroupedMatmul.
struct RowGroups {
  Value offsets;
  double share = 1;  ///< Of all rows, on average.
};

/// The operands of Matmul, as values.
struct Product {
  Value a;
  Value b;
  Value c;
  bool transpose_a = false;
  bool transpose_b = false;
  Value bias;
  Value addend;
  float scale = 1;
  RowGroups groups;  ///< With offsets, it is a GroupedMatmul.
};

void multiply(Program& program, const char* name, const Product& product);

}  // namespace tiercel
