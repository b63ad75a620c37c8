#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "tiercel/backend/cpu/upcoming.h"
#include "tiercel/core/tensor.h"

// Matmul and attention both copy their operands into small blocks that stay in cache, and
// multiply those. A block is made of 32-bit words: each is one fp32 value, or a pair of bf16.

namespace tiercel::cpu {

enum class Arithmetic : uint8_t { fp32, bf16_pairs, emulated_bf16_pairs, bf16_tiles };

/// What the words of a block hold. A pair is two neighbours in a row, or two in a column.
enum class Packing : uint8_t { fp32, row_pairs, column_pairs };

// A product sums along the rows of its left operand and down the columns of its right one.
constexpr Packing left_packing(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::fp32 ? Packing::fp32 : Packing::row_pairs;
}
constexpr Packing right_packing(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::fp32 ? Packing::fp32 : Packing::column_pairs;
}
constexpr int64_t words_for(int64_t values, Arithmetic arithmetic) {
  return arithmetic == Arithmetic::fp32 ? values : ceil_div(values, 2);
}

/// A block that is packed into has a multiple of this many rows, and of words in a row.
inline constexpr int64_t kBlockMultiple = 16;
/// The right operand and the result of a product are whole panels. This many columns always are.
inline constexpr int64_t kColumnMultiple = 32;

struct Block {
  float* words = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  /// Row-major if 0. Otherwise the columns are cut into panels this wide, a power of two that is
  /// the width of the product's register tile, and each panel is row-major by itself.
  int64_t panel_cols = 0;

  int64_t stride() const { return panel_cols > 0 ? panel_cols : cols; }
  float* at(int64_t row, int64_t col) const {
    const int64_t within = col & (panel_cols - 1);
    return words + (col - within) * rows + row * stride() + within;
  }

  /// The top left corner of a row-major block of fp32.
  Tensor corner(int64_t height, int64_t width) const {
    return {words, DType::f32, height, width, cols};
  }
};

inline void clear(const Block& block) { std::fill_n(block.words, block.rows * block.cols, 0.0F); }

/// target = scale · sums + bias + addend, as in a Matmul.
struct Output {
  Tensor target;
  Tensor bias;
  Tensor addend;
  float scale = 1;
};

/// result = left · right, or += if `accumulate`, over all columns of `result`.
struct Product {
  Arithmetic arithmetic = Arithmetic::fp32;
  Block left;
  Block right;
  Block result;
  int64_t rows = 0;         ///< The blocks must have them up to a multiple of kBlockMultiple.
  int64_t depth_words = 0;  ///< A multiple of kBlockMultiple.
  bool accumulate = false;
  std::span<const Lines> upcoming;
  /// If there is one, the sums go there, and what `result` holds afterwards is unspecified.
  const Output* output = nullptr;
};

/// Attention works on square tiles of this many keys and queries.
inline constexpr int64_t kTile = 64;

/// Attention's raw scores with a row for each key, so that a softmax never sums across a vector.
struct ScoreTile {
  float* scores = nullptr;
  const int32_t* first_keys = nullptr;  ///< The earliest key that each query sees.
  int32_t first_key = 0;
  int32_t first_query = 0;
  float scale = 1;
  float cap = 0;
  bool pairs = false;  ///< Whether the products that follow take bf16 pairs.
};

/// The running softmax of a tile of queries.
struct SoftmaxState {
  float* maxima = nullptr;
  float* sums = nullptr;
  Block weighted;  ///< The sum of exponentials times values, with a column for each query.
};

struct ScoreGradients {
  const float* log_sums = nullptr;
  const float* deltas = nullptr;  ///< out · dout for each query.
  /// dout · v on entry. The scores' gradient on return, as the right operand of a product.
  float* gradients = nullptr;
  /// The probabilities and the scores' gradient, as left operands. In fp32 these are the very
  /// buffers `scores` and `gradients`.
  float* left_probabilities = nullptr;
  float* left_gradients = nullptr;
};

}  // namespace tiercel::cpu
