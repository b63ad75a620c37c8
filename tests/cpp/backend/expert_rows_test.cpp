#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backend/conformance.h"

namespace tiercel::testing {
namespace {

constexpr int32_t kLeastInteger = std::numeric_limits<int32_t>::min();
constexpr int32_t kMostInteger = std::numeric_limits<int32_t>::max();

struct Grouping {
  int64_t rows;
  std::vector<int32_t> offsets;
};

const Grouping kGroupings[] = {{1, {0, 1}},
                               {4, {0, 0, 1, 1, 2, 3, 3, 4, 4}},  // As in decoding.
                               {70, {0, 0, 70, 70}},
                               {187, {0, 3, 3, 20, 150, 151, 187}},
                               {40, {11, 13, 29}},  // As for a tile of some of the experts.
                               {9, {5, 5, 5}},
                               {30, {kLeastInteger, -1, 7, 31, kMostInteger}},
                               {30, {kMostInteger, 20, 4, 19, kLeastInteger}}};

Range rows_between(Tensor offsets, int64_t group, int64_t rows) {
  const auto bounded = [&](int64_t index) {
    return std::clamp<int64_t>(offsets.row<int32_t>(0)[index], 0, rows);
  };
  return {bounded(group), std::max(bounded(group), bounded(group + 1))};
}

/// Makes NaN of the rows that belong to no group.
void poison_other_rows(Tensor tensor, Tensor offsets) {
  std::vector<bool> grouped(tensor.rows);
  for (int64_t group = 0; group + 1 < offsets.cols; ++group) {
    const Range rows = rows_between(offsets, group, tensor.rows);
    std::fill(grouped.begin() + rows.begin, grouped.begin() + rows.end, true);
  }
  for (int64_t row = 0; row < tensor.rows; ++row) {
    for (int64_t col = 0; col < tensor.cols && !grouped[row]; ++col) {
      set(tensor, row, col, std::nan(""));
    }
  }
}

}  // namespace

std::vector<Matmul> matmuls_of(const GroupedMatmul& operands) {
  const int64_t groups = operands.offsets.cols - 1;
  std::vector<Matmul> all(groups, operands.product);
  for (int64_t group = 0; group < groups; ++group) {
    Matmul& one = all[group];
    const Range rows = rows_between(operands.offsets, group, one.a.rows);
    const auto cut = [&](Tensor& tensor, bool has_all_rows) {
      if (!tensor) return;
      tensor = tensor.slice_rows(has_all_rows ? rows : even_part(tensor.rows, groups, group));
    };
    cut(one.a, true);
    cut(one.b, one.transpose_a);
    cut(one.c, !one.transpose_a);
    cut(one.addend, !one.transpose_a);
    cut(one.bias, false);
  }
  return all;
}

GroupedMatmul Conformance::random_grouped_matmul(DType dtype, int layout,
                                                 const std::vector<int32_t>& offsets, int64_t rows,
                                                 int64_t inputs, int64_t outputs) {
  const int64_t groups = std::ssize(offsets) - 1;
  GroupedMatmul operands{{.a = normal(dtype, rows, inputs)}, integers(offsets)};
  Matmul& product = operands.product;
  product.transpose_a = layout == 2;
  product.transpose_b = layout == 1;
  product.b = product.transpose_b ? normal(dtype, groups * outputs, inputs)
                                  : normal(dtype, layout == 2 ? rows : groups * inputs, outputs);
  poison_other_rows(product.a, operands.offsets);
  if (product.transpose_a) poison_other_rows(product.b, operands.offsets);
  const DType output = coin() ? dtype : DType::f32;
  product.c = poisoned(output, product.transpose_a ? groups * inputs : rows, outputs);
  if (!product.transpose_a && coin()) product.bias = normal(DType::f32, groups, outputs);
  const bool may_add = output == DType::f32 || !product.bias;
  if (may_add && coin()) product.addend = normal(output, product.c.rows, outputs);
  if (coin()) product.scale = 0.7F;
  if (product.addend && coin()) product.c = product.addend;
  return operands;
}

namespace {

void check_grouped_matmul(Backend& backend, const GroupedMatmul& operands) {
  const Tensor c = operands.product.c;
  // Rows of no group must keep what they hold, and a NaN could not show that.
  for (int64_t row = 0; row < c.rows && !operands.product.transpose_a; ++row) {
    for (int64_t col = 0; col < c.cols; ++col) {
      if (std::isnan(get(c, row, col))) set(c, row, col, 77);
    }
  }
  Values expected(c);
  int64_t depth = 1;
  for (const Matmul& one : matmuls_of(operands)) {
    const auto bytes = static_cast<std::byte*>(one.c.data) - static_cast<std::byte*>(c.data);
    const int64_t first_row = bytes / (c.stride * size_of(c.dtype));
    const Values own = reference_product(one);
    std::copy(own.all.begin(), own.all.end(), expected.all.begin() + first_row * c.cols);
    depth = std::max(depth, one.transpose_a ? one.a.rows : one.a.cols);
  }
  backend.grouped_matmul(operands);
  EXPECT_TRUE(is_near(c, expected, 1e-5 * std::sqrt(static_cast<double>(depth))));
}

TEST_P(Conformance, GroupedMatmulWithFewAndUnevenRowsOrNone) {
  for (const Grouping& grouping : kGroupings) {
    for (int trial = 0; trial < 12; ++trial) {
      SCOPED_TRACE(::testing::Message()
                   << "grouping " << &grouping - kGroupings << ", trial " << trial);
      const int64_t most = trial < 6 ? 8 : 50;
      check_grouped_matmul(
          *backend_, random_grouped_matmul(kRealTypes[trial % 2], trial % 3, grouping.offsets,
                                           grouping.rows, between(1, most), between(1, most)));
    }
  }
}

TEST_P(Conformance, GroupedMatmulOverSeveralBlocks) {
  // Rows, inputs and outputs.
  const int64_t shapes[][3] = {{830, 9, 17}, {12, 790, 11}, {12, 10, 610}};
  for (const auto& [rows, inputs, outputs] : shapes) {
    const std::vector<int32_t> offsets{0, 1, 1, 4, static_cast<int32_t>(rows)};
    for (int trial = 0; trial < 6; ++trial) {
      SCOPED_TRACE(::testing::Message() << inputs << " inputs, trial " << trial);
      check_grouped_matmul(*backend_, random_grouped_matmul(kRealTypes[trial % 2], trial % 3,
                                                            offsets, rows, inputs, outputs));
    }
  }
}

TEST_P(Conformance, GroupedMatmulWithTheMostGroups) {
  std::vector<int32_t> offsets(kMostExperts + 1);
  for (int32_t& offset : offsets) offset = static_cast<int32_t>(between(0, 20));
  std::sort(offsets.begin(), offsets.end());
  for (int layout = 0; layout < 2; ++layout) {
    check_grouped_matmul(*backend_,
                         random_grouped_matmul(kRealTypes[layout], layout, offsets, 20, 3, 2));
  }
}

TEST_P(Conformance, GroupSums) {
  for (const Grouping& grouping : kGroupings) {
    for (const DType dtype : kRealTypes) {
      const Tensor offsets = integers(grouping.offsets);
      const Tensor source = normal(dtype, grouping.rows, between(250, 300));
      poison_other_rows(source, offsets);
      const Tensor sums = normal(DType::f32, offsets.cols - 1, source.cols);
      Values expected(sums);
      for (int64_t group = 0; group < sums.rows; ++group) {
        const Range rows = rows_between(offsets, group, source.rows);
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          for (int64_t col = 0; col < sums.cols; ++col)
            expected(group, col) += get(source, row, col);
        }
      }
      backend_->add_group_sums(source, offsets, sums);
      EXPECT_TRUE(is_near(sums, expected, 1e-4)) << "grouping " << &grouping - kGroupings;
    }
  }
}

/// Runs `body(token, row)` for the places that are rows, in their order.
void for_places(const TokenRowMap& map, const std::function<void(int64_t, int64_t)>& body) {
  const int64_t chosen = map.rows.rows / map.tokens.rows;
  for (int64_t index = 0; index < map.rows.rows; ++index) {
    const int64_t token = index / chosen;
    const int64_t row = map.places ? map.places.row<int32_t>(token)[index % chosen] : index;
    if (row >= 0 && row < map.rows.rows) body(token, row);
  }
}

void check_spreading(Backend& backend, const TokenRowMap& map) {
  Values expected(map.rows);
  for_places(map, [&](int64_t token, int64_t row) {
    for (int64_t col = 0; col < expected.cols; ++col)
      expected(row, col) = get(map.tokens, token, col);
  });
  backend.spread_rows(map);
  EXPECT_TRUE(is_near(map.rows, expected, 0));
}

void check_collecting(Backend& backend, const TokenRowMap& map, Tensor addend) {
  Values expected = addend ? Values(addend) : Values(map.tokens.rows, map.tokens.cols);
  for_places(map, [&](int64_t token, int64_t row) {
    for (int64_t col = 0; col < expected.cols; ++col) {
      expected(token, col) = static_cast<float>(expected(token, col) + get(map.rows, row, col));
    }
  });
  backend.collect_rows(map, addend);
  EXPECT_TRUE(is_near(map.tokens, expected, 0));
}

TEST_P(Conformance, RowsAreSpreadAndCollected) {
  for (int trial = 0; trial < 24; ++trial) {
    SCOPED_TRACE(trial);
    const int64_t tokens = trial < 4 ? 1 : between(2, 40);
    const int64_t chosen = trial == 4 ? kMostChoices : between(1, 4);
    const int64_t rows = tokens * chosen;
    const int64_t cols = between(1, 300);
    const DType token_dtype = kRealTypes[trial % 2];
    TokenRowMap map{normal(token_dtype, tokens, cols),
                    normal(kRealTypes[trial / 2 % 2], rows, cols)};
    if (trial / 4 % 3 > 0) {
      std::vector<int32_t> places(rows);
      std::iota(places.begin(), places.end(), 0);
      for (int64_t index = 1; index < rows; ++index)
        std::swap(places[index], places[between(0, index)]);
      for (const int32_t wild : {-1, static_cast<int32_t>(rows), kLeastInteger, kMostInteger}) {
        if (trial / 4 % 3 == 2) places[between(0, rows - 1)] = wild;
      }
      map.places = poisoned(DType::i32, tokens, chosen);
      for (int64_t token = 0; token < tokens; ++token) {
        std::copy_n(places.begin() + token * chosen, chosen, map.places.row<int32_t>(token));
      }
    }
    const TokenRowMap blank{poisoned(token_dtype, tokens, cols), map.rows, map.places};
    check_collecting(*backend_, blank,
                     coin() ? normal(kRealTypes[coin()], tokens, cols) : Tensor{});
    check_collecting(*backend_, map, map.tokens);
    check_spreading(*backend_, map);
  }
}

TEST_P(Conformance, RowsPastTheirCountAreLeftAlone) {
  constexpr int64_t kRows = 19;
  for (const int32_t count : {kLeastInteger, 0, 7, kMostInteger}) {
    SCOPED_TRACE(count);
    const Tensor row_count = integers({count});
    const Tensor x = normal(DType::f32, kRows, 21);
    const Tensor dy = normal(DType::f32, kRows, x.cols);
    const Tensor y = normal(DType::f32, kRows, x.cols);
    const Tensor weights = normal(DType::f32, kRows, 1);
    const Tensor products = normal(DType::f32, kRows, 1);
    Values weighed(y);
    Values dots(products);
    Values dx(x);
    for (int64_t row = 0; row < std::min<int64_t>(count, kRows); ++row) {
      dots(row, 0) = 0;
      for (int64_t col = 0; col < x.cols; ++col) {
        weighed(row, col) = get(x, row, col) * get(weights, row, 0);
        dots(row, 0) += get(x, row, col) * get(dy, row, col);
        dx(row, col) = get(dy, row, col);
      }
    }
    const Activation identity{.kind = ActivationKind::identity, .x = x, .row_count = row_count};
    backend_->activate(identity, y);
    backend_->weigh_rows(weights, y, row_count);
    backend_->row_products(x, dy, products, row_count);
    backend_->activate_backward(identity, dy);
    EXPECT_TRUE(is_near(y, weighed, 1e-6));
    EXPECT_TRUE(is_near(products, dots, 1e-4));
    EXPECT_TRUE(is_near(x, dx, 0));
  }
}

TEST_P(Conformance, OnlyTheChoicesOfUsedTokensAndOwnExpertsGetRows) {
  const auto by_token = [](Tensor row) { return Tensor::dense(row.data, DType::i32, 5, 2); };
  const ChoiceOrder order{by_token(integers({3, 2, 1, 4, 2, 3, kLeastInteger, kMostInteger, 2, 0})),
                          by_token(poisoned(DType::i32, 1, 10)), poisoned(DType::i32, 1, 3),
                          integers({0, 9, -1, 5, 5}), 2};
  backend_->order_choices(order);
  EXPECT_TRUE(is_near(order.offsets, Values(integers({0, 2, 3})), 0));
  EXPECT_TRUE(
      is_near(order.places, Values(by_token(integers({2, 0, -1, -1, -1, -1, -1, -1, 1, -1}))), 0));
}

TEST_P(Conformance, RowsAreWeighedAndMultiplied) {
  for (int trial = 0; trial < 8; ++trial) {
    SCOPED_TRACE(trial);
    const int64_t rows = trial < 2 ? 1 : between(2, 90);
    const Tensor x = normal(kRealTypes[trial % 2], rows, between(1, trial < 4 ? 20 : 600));
    const Tensor other = normal(x.dtype, rows, x.cols);
    const Tensor weights = normal(DType::f32, rows, 1);
    const Tensor products = poisoned(DType::f32, rows, 1);
    Values weighed(x);
    Values dots(rows, 1);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 0; col < x.cols; ++col) {
        dots(row, 0) += get(x, row, col) * get(other, row, col);
        weighed(row, col) *= get(weights, row, 0);
      }
    }
    backend_->row_products(x, other, products, {});
    backend_->weigh_rows(weights, x, {});
    EXPECT_TRUE(is_near(products, dots, 1e-4));
    EXPECT_TRUE(is_near(x, weighed, 1e-6));
  }
}

}  // namespace
}  // namespace tiercel::testing
