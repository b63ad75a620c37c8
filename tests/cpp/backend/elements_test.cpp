#include <bit>
#include <cmath>
#include <numbers>

#include "backend/conformance.h"

namespace tiercel::testing {
namespace {

/// From one value to enough for several threads, in many rows and in one.
constexpr std::pair<int64_t, int64_t> kSizes[] = {{1, 1}, {5, 16}, {211, 139}, {1, 30011}};

TEST_P(Conformance, ZeroCopyAndAdd) {
  for (const auto& [rows, cols] : kSizes) {
    for (int types = 0; types < 4; ++types) {
      const Tensor source = normal(kRealTypes[types / 2], rows, cols);
      const Tensor target = poisoned(kRealTypes[types % 2], rows, cols);
      backend_->copy(source, target);
      EXPECT_TRUE(is_near(target, Values(source), 0));
      backend_->zero(target);
      EXPECT_TRUE(is_near(target, Values(rows, cols), 0));
    }
    const Tensor source = normal(DType::f32, rows, cols);
    const Tensor target = normal(DType::f32, rows, cols);
    Values expected(target);
    std::ranges::transform(expected.all, Values(source).all, expected.all.begin(), std::plus());
    backend_->add(source, target);
    EXPECT_TRUE(is_near(target, expected, 0));
  }
}

TEST_P(Conformance, Scale) {
  for (const auto& [rows, cols] : kSizes) {
    for (int types = 0; types < 4; ++types) {
      const Tensor source = normal(kRealTypes[types / 2], rows, cols);
      const Tensor target = poisoned(kRealTypes[types % 2], rows, cols);
      Values expected(source);
      for (double& value : expected.all) value *= -0.22F;
      backend_->scale(source, -0.22F, target);
      EXPECT_TRUE(is_near(target, expected, 1e-6));
    }
  }
}

TEST_P(Conformance, ScaleByAStoredFactor) {
  for (const auto& [rows, cols] : kSizes) {
    const Tensor factor = normal(DType::f32, 1, 1);
    const Tensor target = normal(DType::f32, rows, cols);
    Values expected(target);
    for (double& value : expected.all) value *= get(factor, 0, 0);
    backend_->scale_by(factor, target);
    EXPECT_TRUE(is_near(target, expected, 0));
  }
}

TEST_P(Conformance, CopyRoundsTiesToEvenAndKeepsNaN) {
  const std::pair<uint32_t, uint16_t> cases[] = {
      {0x3F808000, 0x3F80}, {0x3F818000, 0x3F82}, {0x3F808001, 0x3F81}, {0xBF817FFF, 0xBF81},
      {0x7F7FFFFF, 0x7F80}, {0xFF800000, 0xFF80}, {0x80000000, 0x8000}, {0x7F800001, 0x7FC0},
      {0xFFFFFFFF, 0xFFFF}, {0x00018000, 0x0002}};
  const Tensor source = poisoned(DType::f32, 1, 1);
  const Tensor target = poisoned(DType::bf16, 1, 1);
  for (const auto& [bits, rounded] : cases) {
    *source.row<float>(0) = std::bit_cast<float>(bits);
    backend_->copy(source, target);
    EXPECT_EQ(target.row<BFloat16>(0)->bits, rounded) << std::hex << bits;
  }
}

TEST_P(Conformance, ColumnSumsAndSquares) {
  for (const DType dtype : kRealTypes) {
    for (const auto& [rows, cols] : kSizes) {
      const Tensor source = normal(dtype, rows, cols);
      const Tensor sums = normal(DType::f32, 1, cols);
      Values expected(sums);
      for (int64_t i = 0; i < rows * cols; ++i)
        expected(0, i % cols) += get(source, i / cols, i % cols);
      backend_->add_column_sums(source, sums);
      EXPECT_TRUE(is_near(sums, expected, 5e-5));

      double squares = 0;
      for (const double value : Values(source.slice_rows({0, 1})).all) squares += value * value;
      const Tensor total = zeros(DType::f64, 1, 1);
      for (int pass = 0; pass < 2; ++pass) backend_->add_squares(source.slice_rows({0, 1}), total);
      EXPECT_NEAR(get(total, 0, 0), 2 * squares, 1e-6 * squares);
    }
  }
}

TEST_P(Conformance, LookupPassesOverOtherTilesAndSumsRepeats) {
  constexpr int64_t kTokens = 190;
  constexpr int64_t kWidth = 201;
  constexpr Range kTile{10, 27};
  std::vector<int32_t> ids(kTokens);
  for (int32_t& id : ids) id = static_cast<int32_t>(between(-1, 40));
  for (const DType dtype : kRealTypes) {
    const Tensor table = normal(dtype, kTile.size(), kWidth);
    const Tensor gradient = normal(DType::f32, kTile.size(), kWidth);
    const Tensor hidden = normal(DType::f32, kTokens, kWidth);
    Values expected_hidden(hidden);
    Values expected_gradient(gradient);
    for (int64_t token = 0; token < kTokens; ++token) {
      for (int64_t col = 0; col < kWidth && kTile.contains(ids[token]); ++col) {
        expected_hidden(token, col) += get(table, ids[token] - kTile.begin, col);
        expected_gradient(ids[token] - kTile.begin, col) += get(hidden, token, col);
      }
    }
    backend_->lookup_backward({gradient, kTile.begin, integers(ids), hidden});
    backend_->lookup({table, kTile.begin, integers(ids), hidden});
    EXPECT_TRUE(is_near(gradient, expected_gradient, 1e-5));
    EXPECT_TRUE(is_near(hidden, expected_hidden, 0));
  }
}

TEST_P(Conformance, RotationBothWays) {
  for (int trial = 0; trial < 26; ++trial) {
    const int64_t half = between(1, 40);
    const bool partial = trial >= 12;
    const int64_t head_dim = 2 * half + (partial ? between(1, 30) : 0);
    const int64_t start = trial >= 16 ? between(0, head_dim - 2 * half) : 0;
    const bool adjacent = trial >= 20;
    std::vector<int32_t> positions(150);
    for (int32_t& position : positions) position = static_cast<int32_t>(between(0, 19));
    const Rotation operands{normal(kRealTypes[trial % 2], 150, 3 * head_dim),
                            normal(DType::f32, 20, 2 * half),
                            integers(positions),
                            coin(),
                            partial ? head_dim : 0,
                            start,
                            adjacent};
    Values expected(operands.x);
    for (int64_t token = 0; token < expected.rows; ++token) {
      for (int64_t pair = 0; pair < 3 * half; ++pair) {
        const int64_t col = pair / half * head_dim + start + pair % half * (adjacent ? 2 : 1);
        const int64_t partner = col + (adjacent ? 1 : half);
        const double cosine = get(operands.table, positions[token], pair % half);
        const double sine =
            get(operands.table, positions[token], half + pair % half) * (operands.inverse ? -1 : 1);
        const double first = expected(token, col);
        const double second = expected(token, partner);
        expected(token, col) = first * cosine - second * sine;
        expected(token, partner) = second * cosine + first * sine;
      }
    }
    backend_->rotate(operands);
    EXPECT_TRUE(is_near(operands.x, expected, 2e-6));
  }
}

double activation(ActivationKind kind, double x) {
  if (kind == ActivationKind::identity) return x;
  if (kind == ActivationKind::sigmoid) return 1 / (1 + std::exp(-x));
  if (kind == ActivationKind::relu) return std::max(x, 0.0);
  if (kind == ActivationKind::silu) return x / (1 + std::exp(-x));
  if (kind == ActivationKind::gelu_erf) return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

void check_activation(Backend& backend, const Activation& operands, Tensor y, Tensor dy) {
  Values expected_y(y.rows, y.cols);
  Values dx = expected_y;
  Values dmultiplier = expected_y;
  for (int64_t row = 0; row < y.rows; ++row) {
    for (int64_t col = 0; col < y.cols; ++col) {
      const auto at = [&](double offset) {
        return activation(operands.kind, get(operands.x, row, col) + offset);
      };
      const double multiplier = operands.multiplier ? get(operands.multiplier, row, col) : 1;
      expected_y(row, col) = at(0) * multiplier;
      dx(row, col) = get(dy, row, col) * multiplier * (at(1e-6) - at(-1e-6)) / 2e-6;
      dmultiplier(row, col) = get(dy, row, col) * at(0);
    }
  }
  backend.activate(operands, y);
  backend.activate_backward(operands, dy);
  EXPECT_TRUE(is_near(y, expected_y, 1e-5));
  EXPECT_TRUE(is_near(operands.x, dx, 1e-5));
  EXPECT_TRUE(!operands.multiplier || is_near(operands.multiplier, dmultiplier, 1e-5));
}

TEST_P(Conformance, ActivationsBothWays) {
  for (int trial = 0; trial < 24; ++trial) {
    SCOPED_TRACE(trial);
    const DType dtype = kRealTypes[trial % 2];
    const Activation operands{.kind = static_cast<ActivationKind>(trial / 4),
                              .x = normal(dtype, 130, 135, 3),
                              .multiplier = trial % 4 < 2 ? Tensor{} : normal(dtype, 130, 135)};
    set(operands.x, 0, 0, 512);
    set(operands.x, 0, 1, -512);
    check_activation(*backend_, operands, poisoned(dtype, 130, 135), normal(dtype, 130, 135));
  }
}

TEST_P(Conformance, ClampedActivationBothWays) {
  constexpr double kLimit = 3.5;
  constexpr float kSlope = 1.702F;
  const auto gate = [](double x) { return x / (1 + std::exp(-kSlope * x)); };
  for (const DType dtype : kRealTypes) {
    const Activation operands{.x = normal(dtype, 130, 135, 3),
                              .multiplier = normal(dtype, 130, 135, 3),
                              .clamping = {kLimit, kSlope}};
    const Tensor y = poisoned(dtype, 130, 135);
    const Tensor dy = normal(dtype, 130, 135);
    const double edges[] = {kLimit, -kLimit, 512, -512};
    for (int64_t col = 0; col < 16; ++col) {
      set(operands.x, 0, col, edges[col % 4]);
      set(operands.multiplier, 0, col, edges[col / 4]);
    }
    Values expected_y(y.rows, y.cols);
    Values dx = expected_y;
    Values dmultiplier = expected_y;
    for (int64_t row = 0; row < y.rows; ++row) {
      for (int64_t col = 0; col < y.cols; ++col) {
        const double x = get(operands.x, row, col);
        const double multiplier = get(operands.multiplier, row, col);
        const double gated = gate(std::min(x, kLimit));
        const double factor = std::clamp(multiplier, -kLimit, kLimit) + 1;
        const double slope = x <= kLimit ? (gate(x + 1e-6) - gate(x - 1e-6)) / 2e-6 : 0;
        expected_y(row, col) = gated * factor;
        dx(row, col) = get(dy, row, col) * slope * factor;
        dmultiplier(row, col) = std::abs(multiplier) <= kLimit ? get(dy, row, col) * gated : 0;
      }
    }
    backend_->activate(operands, y);
    backend_->activate_backward(operands, dy);
    EXPECT_TRUE(is_near(y, expected_y, 1e-5));
    EXPECT_TRUE(is_near(operands.x, dx, 1e-5));
    EXPECT_TRUE(is_near(operands.multiplier, dmultiplier, 1e-5));

    // Otherwise a step that has gone wrong would not be skipped.
    set(operands.x, 0, 0, std::nan(""));
    set(operands.multiplier, 0, 1, std::nan(""));
    backend_->activate(operands, y);
    EXPECT_TRUE(std::isnan(get(y, 0, 0)) && std::isnan(get(y, 0, 1)));
  }
}

}  // namespace
}  // namespace tiercel::testing
