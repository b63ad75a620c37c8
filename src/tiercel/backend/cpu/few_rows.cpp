#include "tiercel/backend/cpu/few_rows.h"

#include <algorithm>

#include "tiercel/backend/cpu/kernels.h"
#include "tiercel/backend/cpu/matmul.h"
#include "tiercel/backend/cpu/matmul_plan.h"
#include "tiercel/backend/cpu/workers.h"

namespace tiercel::cpu {
namespace {

/// All of the left operand, with a gap that keeps its rows from evicting each other.
Block whole_left(const Matmul& block, Arithmetic arithmetic, float* words) {
  return {words, round_up(block.c.rows, kBlockMultiple),
          round_up(words_for(block.a.cols, arithmetic), 2 * kBlockMultiple) + kBlockMultiple};
}

class FewRows {
 public:
  FewRows(const Matmul& block, Arithmetic arithmetic, float* scratch)
      : block_(block),
        arithmetic_(arithmetic),
        steps_(block.a.cols, arithmetic),
        carver_(scratch) {}

  void run(const Matmul& next) const {
    kernels().pack(block_.a, false, left_packing(arithmetic_), left_);
    const int64_t panels = ceil_div(block_.c.cols, width_);
    for (int64_t panel = 0; panel < panels; ++panel) {
      multiply_panel(panel_of(block_, panel),
                     panel + 1 < panels ? panel_of(block_, panel + 1).b : panel_of(next, 0).b);
    }
  }

 private:
  Matmul panel_of(const Matmul& block, int64_t panel) const {
    return block_of(block, {{0, block.c.rows}, piece({0, block.c.cols}, width_, panel)});
  }

  void multiply_panel(const Matmul& panel, Tensor next_weights) const {
    const Output output{panel.c, panel.bias, panel.addend, panel.scale};
    for (int64_t step = 0; step < steps_.count(); ++step) {
      const Range depth = steps_[step];
      const int64_t words = round_up(words_for(depth.size(), arithmetic_), kBlockMultiple);
      const Block right{right_, words, width_, kernels().panel_columns};
      kernels().pack(panel.b.slice_cols(depth), true, right_packing(arithmetic_), right);
      Upcoming upcoming;
      upcoming.add(next_weights.slice_rows(even_part(next_weights.rows, steps_.count(), step)));
      kernels().multiply(
          {.arithmetic = arithmetic_,
           .left = {left_.at(0, words_for(depth.begin, arithmetic_)), left_.rows, left_.cols},
           .right = right,
           .result = sums_,
           .rows = panel.c.rows,
           .depth_words = words,
           .accumulate = step > 0,
           .upcoming = upcoming.lines(),
           .output = step + 1 == steps_.count() ? &output : nullptr});
    }
  }

  const Matmul& block_;
  Arithmetic arithmetic_;
  DepthSteps steps_;
  Carver carver_;
  int64_t width_ = std::max(kernels().panel_columns, kBlockMultiple);
  // The first two fit where another block has its right operand, and the third where it has sums.
  float* right_ = carver_.take(blocking_of(arithmetic_).most_depth_words * width_);
  Block sums_{carver_.take(round_up(block_.c.rows, kBlockMultiple) * width_),
              round_up(block_.c.rows, kBlockMultiple), width_};
  Block left_ = whole_left(block_, arithmetic_, carver_.take(kMostSumWords));
};

}  // namespace

bool has_few_rows(const Matmul& block, Arithmetic arithmetic) {
  const Block left = whole_left(block, arithmetic, nullptr);
  return !block.transpose_a && block.transpose_b && block.a.cols > 0 &&
         block.c.rows <= blocking_of(arithmetic).most_few_rows &&
         left.rows * left.cols <= kMostSumWords;
}

void multiply_few_rows(const Matmul& block, const Matmul& next, Arithmetic arithmetic,
                       float* scratch) {
  FewRows(block, arithmetic, scratch).run(next);
}

}  // namespace tiercel::cpu
