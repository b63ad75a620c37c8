#include <cmath>

#include "backend/conformance.h"

namespace tiercel::testing {
namespace {

Values oriented(Tensor tensor, bool transpose) {
  Values values(transpose ? tensor.cols : tensor.rows, transpose ? tensor.rows : tensor.cols);
  for (int64_t row = 0; row < values.rows; ++row) {
    for (int64_t col = 0; col < values.cols; ++col) {
      values(row, col) = get(tensor, transpose ? col : row, transpose ? row : col);
    }
  }
  return values;
}

}  // namespace

Values reference_product(const Matmul& operands) {
  const Values a = oriented(operands.a, operands.transpose_a);
  const Values b = oriented(operands.b, !operands.transpose_b);
  Values expected = operands.addend ? Values(operands.addend) : Values(a.rows, b.rows);
  for (int64_t row = 0; row < a.rows; ++row) {
    for (int64_t col = 0; col < b.rows; ++col) {
      double sum = 0;
      for (int64_t inner = 0; inner < a.cols; ++inner) sum += a(row, inner) * b(col, inner);
      expected(row, col) += operands.scale * sum + (operands.bias ? get(operands.bias, 0, col) : 0);
    }
  }
  return expected;
}

::testing::AssertionResult multiplies_correctly(Backend& backend, const Matmul& operands) {
  const Values expected = reference_product(operands);
  const int64_t depth = operands.transpose_a ? operands.a.rows : operands.a.cols;
  backend.matmul(operands);
  return is_near(operands.c, expected, 1e-5 * std::sqrt(static_cast<double>(depth)));
}

Matmul Conformance::random_matmul(DType dtype, int layout, int64_t rows, int64_t cols,
                                  int64_t depth) {
  Matmul operands{.transpose_a = layout / 2 == 1, .transpose_b = layout % 2 == 1};
  operands.a = operands.transpose_a ? normal(dtype, depth, rows) : normal(dtype, rows, depth);
  operands.b = operands.transpose_b ? normal(dtype, cols, depth) : normal(dtype, depth, cols);
  operands.c = poisoned(coin() ? dtype : DType::f32, rows, cols);
  if (coin()) operands.bias = normal(DType::f32, 1, cols);
  const bool may_add = operands.c.dtype == DType::f32 || !operands.bias;
  if (may_add && coin()) operands.addend = normal(operands.c.dtype, rows, cols);
  if (coin()) operands.scale = 0.7F;
  if (operands.addend && coin()) operands.c = operands.addend;
  return operands;
}

TEST_P(Conformance, MatmulAtRaggedSizes) {
  for (int trial = 0; trial < 160; ++trial) {
    const int64_t most = trial < 64 ? 8 : 130;
    const Matmul operands = random_matmul(kRealTypes[trial / 4 % 2], trial % 4, between(1, most),
                                          between(1, most), between(1, most));
    ASSERT_TRUE(multiplies_correctly(*backend_, operands)) << "trial " << trial;
  }
}

TEST_P(Conformance, MatmulOverSeveralBlocks) {
  const int64_t shapes[][3] = {{1201, 17, 35}, {9, 1003, 40}, {101, 70, 1601}, {128, 128, 768}};
  for (const auto& shape : shapes) {
    for (int trial = 0; trial < 8; ++trial) {
      const Matmul operands =
          random_matmul(kRealTypes[trial / 4], trial % 4, shape[0], shape[1], shape[2]);
      ASSERT_TRUE(multiplies_correctly(*backend_, operands)) << "trial " << trial;
    }
  }
}

}  // namespace tiercel::testing
