#include "tiercel/machine/typical_indices.h"

#include <gtest/gtest.h>

#include <array>

namespace tiercel {
namespace {

std::vector<int32_t> indices_for(const char* name, int64_t rows, int64_t cols) {
  const std::array tensors{Tensor::dense(nullptr, DType::bf16, 12, 64),
                           Tensor::dense(nullptr, DType::i32, rows, cols)};
  return typical_indices(name, tensors, tensors[1], {4, 3});
}

TEST(TypicalIndices, ExpertsShareTheRowsEvenly) {
  EXPECT_EQ(indices_for("experts", 1, 4), (std::vector{0, 4, 8, 12}));
}

TEST(TypicalIndices, EachChoiceHasARowOfItsOwn) {
  EXPECT_EQ(indices_for("spread rows", 3, 2), (std::vector{0, 3, 1, 4, 2, 5}));
}

TEST(TypicalIndices, ACountOfRowsCoversAllThatAreTimed) {
  for (const char* name : {"activation", "activation gradient", "weigh rows", "row products"}) {
    EXPECT_EQ(indices_for(name, 1, 1), std::vector{12}) << name;
  }
}

TEST(TypicalIndices, OtherOperationsGetPositions) {
  EXPECT_EQ(indices_for("attention", 1, 6), (std::vector{0, 1, 2, 0, 0, 1}));
}

}  // namespace
}  // namespace tiercel
