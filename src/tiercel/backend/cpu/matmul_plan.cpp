#include "tiercel/backend/cpu/matmul_plan.h"

#include <algorithm>
#include <limits>

namespace tiercel::cpu {
namespace {

/// What packing one word costs, in multiply-adds of words.
constexpr int64_t kPackingCost = 12;
/// Every piece of a block packs the right operand again, which fewer rows would not repay.
constexpr int64_t kLeastPieceRows = 256;

/// The size of equal pieces, no larger than `most`, that cover `size`.
int64_t even_size(int64_t size, int64_t most, int64_t multiple) {
  return round_up(ceil_div(size, ceil_div(size, most)), multiple);
}

/// The time until the last thread finishes, for each word of depth.
double estimate_cost(const MatmulShape& shape, const MatmulPlan& plan, int threads) {
  const auto block_cost = [](double rows, double cols) {
    return rows * cols + kPackingCost * (rows + cols);
  };
  const int64_t down = ceil_div(shape.rows, plan.block_rows);
  const int64_t across = ceil_div(shape.cols, plan.block_cols);
  const double full =
      block_cost(static_cast<double>(plan.block_rows), static_cast<double>(plan.block_cols));
  const double usual = block_cost(static_cast<double>(shape.rows) / static_cast<double>(down),
                                  static_cast<double>(shape.cols) / static_cast<double>(across));
  return full + static_cast<double>(ceil_div(down * across, threads) - 1) * usual;
}

}  // namespace

MatmulPlan plan_matmul(const MatmulShape& shape, Arithmetic arithmetic, int threads) {
  const int64_t most_rows = kMostPanelBlockRows;
  const int64_t most_cols = kMostBlockColumns;
  const int64_t col_multiple = 2 * kColumnMultiple;
  const int64_t values_in_word = arithmetic == Arithmetic::fp32 ? 1 : 2;

  MatmulPlan plan{.arithmetic = arithmetic};
  plan.block_depth = even_size(std::max<int64_t>(shape.depth, 1), kMostDepthWords * values_in_word,
                               kBlockMultiple * values_in_word);
  MatmulPlan best = plan;
  double best_cost = std::numeric_limits<double>::infinity();
  const int64_t fewest_down = ceil_div(shape.rows, most_rows);
  for (int64_t down = fewest_down; down < fewest_down + threads; ++down) {
    plan.block_rows = round_up(ceil_div(shape.rows, down), kColumnMultiple);
    for (int64_t limit = most_cols; limit > 0; limit -= col_multiple) {
      plan.block_cols = even_size(shape.cols, limit, col_multiple);
      const double cost = estimate_cost(shape, plan, threads);
      if (cost >= best_cost) continue;
      best = plan;
      best_cost = cost;
    }
  }
  return best;
}

int64_t last_block_pieces(const MatmulPlan& plan, int threads) {
  if (threads == 1) return 1;
  return std::max<int64_t>(1, plan.block_rows / kLeastPieceRows);
}

}  // namespace tiercel::cpu
