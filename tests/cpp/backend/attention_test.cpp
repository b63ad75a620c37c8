#include <algorithm>
#include <cmath>

#include "backend/conformance.h"

namespace tiercel::testing {
namespace {

/// Both passes in doubles, one query at a time.
class Reference {
 public:
  Reference(const Attention& operands, Tensor dout, Tensor sinks)
      : out(dout.rows, dout.cols),
        log_sums(operands.log_sums.rows, dout.rows),
        dq(out),
        dk(dout.rows, operands.k.cols),
        dv(dk),
        dsinks(dout.rows, log_sums.rows),
        operands_(operands),
        sinks_(sinks),
        q_(operands.q),
        k_(operands.k),
        v_(operands.v),
        dout_(dout) {
    for (int64_t head = 0; head < log_sums.rows; ++head) {
      for (int64_t query = 0; query < dout.rows; ++query) attend(head, query);
    }
  }

  Values out, log_sums, dq, dk, dv, dsinks;

 private:
  void attend(int64_t head, int64_t query) {
    const int64_t size = operands_.head_dim;
    const int64_t at = head * size;
    const int64_t key_at = (head + operands_.group_offset) / operands_.group_size * size;
    int64_t reach = operands_.positions.row<int32_t>(0)[query];
    if (operands_.window > 0) reach = std::min(reach, operands_.window - 1);
    std::vector<double> weights(reach + 1);
    std::vector<double> pulls(reach + 1);
    std::vector<double> slopes(reach + 1, operands_.scale);
    const double sink = sinks_ ? std::exp(get(sinks_, 0, head)) : 0;
    double total = sink;
    double mean_pull = 0;
    for (int64_t back = 0; back <= reach; ++back) {
      double score = 0;
      for (int64_t i = 0; i < size; ++i) {
        score += q_(query, at + i) * k_(query - back, key_at + i);
        pulls[back] += dout_(query, at + i) * v_(query - back, key_at + i);
      }
      score *= operands_.scale;
      if (const double cap = operands_.cap; cap != 0) {
        slopes[back] /= std::pow(std::cosh(score / cap), 2);
        score = cap * std::tanh(score / cap);
      }
      weights[back] = std::exp(score);
      total += weights[back];
      mean_pull += weights[back] * pulls[back];
    }
    log_sums(head, query) = std::log(total);
    dsinks(query, head) = sink / total * (0 - mean_pull / total);
    for (int64_t back = 0; back <= reach; ++back) {
      const int64_t key = query - back;
      const double probability = weights[back] / total;
      const double dscore = probability * (pulls[back] - mean_pull / total) * slopes[back];
      for (int64_t i = 0; i < size; ++i) {
        out(query, at + i) += probability * v_(key, key_at + i);
        dq(query, at + i) += dscore * k_(key, key_at + i);
        dk(key, key_at + i) += dscore * q_(query, at + i);
        dv(key, key_at + i) += probability * dout_(query, at + i);
      }
    }
  }

  const Attention& operands_;
  Tensor sinks_;
  Values q_, k_, v_, dout_;
};

struct Shape {
  int64_t rows = 1;
  int64_t row_length = 0;
  int64_t head_dim = 0;
  int64_t heads = 1;
  int64_t group_size = 1;
  int64_t group_offset = 0;
  int64_t window = 0;
  int64_t longest_document = 1 << 30;
  double sharpness = 1;
  float cap = 0;
  std::vector<float> sinks;
};

const Shape kShapes[] = {
    {.row_length = 1, .head_dim = 1},
    {.rows = 3, .row_length = 37, .head_dim = 7, .heads = 2, .longest_document = 9},
    {.rows = 2, .row_length = 128, .head_dim = 64, .heads = 3, .group_size = 3},
    {.rows = 2, .row_length = 331, .head_dim = 18, .heads = 4, .group_size = 3, .group_offset = 2},
    {.row_length = 600, .head_dim = 16, .heads = 2, .group_size = 2, .window = 70},
    {.rows = 3, .row_length = 530, .head_dim = 10, .window = 200, .longest_document = 400},
    {.row_length = 130, .head_dim = 80, .heads = 2, .window = 1},
    {.row_length = 150, .head_dim = 33, .sharpness = 40},
    // Two threads share the last row, and five the last two.
    {.rows = 7, .row_length = 270, .head_dim = 6, .heads = 3, .group_size = 3, .window = 99},
    // Too long and wide for a thread to hold the whole row's gradients.
    {.row_length = 2200, .head_dim = 250, .window = 5},
    // Caps that barely bend the scores, that bend them, and that most of them reach.
    {.row_length = 70, .head_dim = 24, .cap = 1000},
    {.rows = 2, .row_length = 90, .head_dim = 72, .heads = 2, .group_size = 2, .cap = 1.5F},
    {.row_length = 100, .head_dim = 9, .window = 40, .sharpness = 40, .cap = 3},
    // The heads of Phi-3, Gemma 2 and Gemma 4, and wide ones that fill no tile.
    {.row_length = 70, .head_dim = 96},
    {.row_length = 81, .head_dim = 256, .heads = 2, .group_size = 2, .window = 50, .cap = 2},
    {.row_length = 83, .head_dim = 512, .heads = 2, .group_size = 2},
    {.rows = 2, .row_length = 35, .head_dim = 275, .longest_document = 30, .cap = 2},
    // Sinks that take some of the softmax, none of it, and all of it.
    {.rows = 2,
     .row_length = 37,
     .head_dim = 7,
     .heads = 3,
     .group_size = 3,
     .window = 9,
     .longest_document = 20,
     .sinks = {1, -100, 100}},
    {.row_length = 20, .head_dim = 275, .heads = 2, .sinks = {0.5F, 3}},
};

double largest(const Values& values) {
  return std::max(std::ranges::max(values.all), -std::ranges::min(values.all));
}

void check_attention(Backend& backend, const Attention& operands,
                     const AttentionGradients& gradients, double sharpness, Tensor sinks = {},
                     Tensor dsinks = {}) {
  const Reference expected(operands, gradients.dout, sinks);
  backend.attention(operands);
  if (sinks) {
    backend.add_sinks({sinks, operands.out, operands.log_sums});
    backend.add_sinks_backward({sinks, operands.out, operands.log_sums}, gradients.dout, dsinks);
  }
  backend.attention_backward(operands, gradients);
  // In bf16, `out` is rounded before the backward pass reads it, as probabilities may be.
  const double error = operands.q.dtype == DType::f32 ? 3e-6 * sharpness : 8e-3;
  const auto tolerance = [&](const Values& values) { return error * (1 + largest(values)); };
  EXPECT_TRUE(is_near(operands.log_sums, expected.log_sums, 5e-6 * sharpness));
  EXPECT_TRUE(is_near(operands.out, expected.out, tolerance(expected.out) / 2));
  EXPECT_TRUE(is_near(gradients.dq, expected.dq, tolerance(expected.dq) * 2));
  EXPECT_TRUE(is_near(gradients.dk, expected.dk, tolerance(expected.dk) * 2));
  EXPECT_TRUE(is_near(gradients.dv, expected.dv, tolerance(expected.dv)));
  EXPECT_TRUE(!sinks || is_near(dsinks, expected.dsinks, tolerance(expected.dsinks)));
}

TEST_P(Conformance, AttentionBothWays) {
  for (const Shape& shape : kShapes) {
    const int64_t tokens = shape.rows * shape.row_length;
    const int64_t width = shape.heads * shape.head_dim;
    const int64_t key_width =
        ceil_div(shape.heads + shape.group_offset, shape.group_size) * shape.head_dim;
    std::vector<int32_t> positions(tokens);
    for (int64_t token = 0, left = 0; token < tokens; ++token, --left) {
      const bool starts = left == 0 || token % shape.row_length == 0;
      if (starts) left = between(1, shape.longest_document);
      positions[token] = starts ? 0 : positions[token - 1] + 1;
    }
    for (const DType dtype : kRealTypes) {
      SCOPED_TRACE(::testing::Message()
                   << "row length " << shape.row_length << ", " << size_of(dtype) << " bytes");
      const Attention operands{
          .q = normal(dtype, tokens, width),
          .k = normal(dtype, tokens, key_width),
          .v = normal(dtype, tokens, key_width),
          .out = poisoned(dtype, tokens, width),
          .log_sums = poisoned(DType::f32, shape.heads, tokens),
          .positions = integers(positions),
          .row_length = shape.row_length,
          .head_dim = shape.head_dim,
          .group_size = shape.group_size,
          .group_offset = shape.group_offset,
          .window = shape.window,
          .scale = static_cast<float>(shape.sharpness / std::sqrt(shape.head_dim)),
          .cap = shape.cap};
      const Tensor sinks = shape.sinks.empty() ? Tensor{} : poisoned(DType::f32, 1, shape.heads);
      for (int64_t head = 0; head < sinks.cols; ++head) set(sinks, 0, head, shape.sinks[head]);
      check_attention(*backend_, operands,
                      {normal(dtype, tokens, width), poisoned(dtype, tokens, width),
                       poisoned(dtype, tokens, key_width), poisoned(dtype, tokens, key_width)},
                      shape.sharpness, sinks,
                      sinks ? poisoned(DType::f32, tokens, shape.heads) : Tensor{});
    }
  }
}

/// On a GPU these go to cuDNN in three tiles. One document has tokens in all of them.
TEST_P(Conformance, AttentionOverALongPackedRow) {
  constexpr int64_t kTokens = 4224;
  constexpr int64_t kHeadDim = 8;
  const auto aligned = [&](Tensor row) {
    auto* values = row.row<BFloat16>(0);
    while (reinterpret_cast<uintptr_t>(values) % 16 != 0) ++values;
    return Tensor::dense(values, DType::bf16, kTokens, kHeadDim);
  };
  const auto input = [&] { return aligned(normal(DType::bf16, 1, (kTokens + 1) * kHeadDim)); };
  const auto output = [&] { return aligned(poisoned(DType::bf16, 1, (kTokens + 1) * kHeadDim)); };
  std::vector<int32_t> positions(kTokens);
  for (int64_t token = 1; token < kTokens; ++token) {
    const bool starts = !Range{1350, 2900}.contains(token) && between(0, 40) == 0;
    positions[token] = starts ? 0 : positions[token - 1] + 1;
  }
  check_attention(*backend_,
                  {.q = input(),
                   .k = input(),
                   .v = input(),
                   .out = output(),
                   .log_sums = poisoned(DType::f32, 1, kTokens),
                   .positions = integers(positions),
                   .row_length = kTokens,
                   .head_dim = kHeadDim,
                   .scale = 0.35F},
                  {input(), output(), output(), output()}, 1);
}

}  // namespace
}  // namespace tiercel::testing
