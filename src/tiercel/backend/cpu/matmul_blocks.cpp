#include "tiercel/backend/cpu/matmul_blocks.h"

#include <algorithm>

#include "tiercel/backend/cpu/kernels.h"

namespace tiercel::cpu {
namespace {

struct PanelBuffers {
  Carver carver;
  float* right = carver.take(kMostDepthWords * kMostBlockColumns);
  float* left = carver.take(kStripRows * kMostDepthWords);
  float* sums = carver.take(kMostPanelBlockRows * kMostBlockColumns);
};

/// The rows and columns of an operand after its transposition, still as they are stored.
Tensor stored_part(Tensor operand, bool transposed, Range rows, Range cols) {
  if (transposed) std::swap(rows, cols);
  return operand.slice_rows(rows).slice_cols(cols);
}

/// Some of a block's rows in a tensor as wide as the output, which may be absent.
Tensor output_part(const MatmulBlock& block, Tensor tensor, Range rows) {
  return tensor ? tensor.slice_rows(rows).slice_cols(block.cols) : Tensor{};
}

/// Scales finished sums, adds the bias and addend, and rounds them into the output.
void finish(const MatmulBlock& block, Range rows, const Block& sums) {
  const Matmul& operands = block.operands;
  if (operands.scale != 1) {
    for (float& sum : std::span(sums.words, rows.size() * sums.cols)) sum *= operands.scale;
  }
  kernels().write_sum(
      sums.corner(rows.size(), block.cols.size()), output_part(block, operands.bias, {0, 1}),
      output_part(block, operands.addend, rows), output_part(block, operands.c, rows));
}

/// A block of the right operand stays in the second-level cache while strips of the left pass by.
class PanelTask {
 public:
  explicit PanelTask(const MatmulBlock& block)
      : block_(block),
        operands_(block.operands),
        arithmetic_(block.plan.arithmetic),
        buffers_{Carver(block.scratch)},
        cols_(round_up(block.cols.size(), kColumnMultiple)),
        steps_(ceil_div(block.depth, block.plan.block_depth)),
        strips_(ceil_div(block.rows.size(), kStripRows)) {}

  void run() const {
    if (steps_ == 0) {
      std::fill_n(buffers_.sums, kStripRows * cols_, 0.0F);
      for (int64_t strip = 0; strip < strips_; ++strip) finish(block_, rows(strip), sums(strip));
    }
    for (int64_t step = 0; step < steps_; ++step) {
      const int64_t words = round_up(words_for(depth(step).size(), arithmetic_), kBlockMultiple);
      const Block right{buffers_.right, words, cols_, true};
      kernels().pack(stored_part(operands_.b, operands_.transpose_b, depth(step), block_.cols),
                     operands_.transpose_b, right_packing(arithmetic_), right);
      for (int64_t strip = 0; strip < strips_; ++strip) multiply_strip(step, strip, right);
    }
  }

 private:
  Range depth(int64_t step) const {
    return piece({0, block_.depth}, block_.plan.block_depth, step);
  }
  Range rows(int64_t strip) const { return piece(block_.rows, kStripRows, strip); }
  Tensor left_source(int64_t step, int64_t strip) const {
    return stored_part(operands_.a, operands_.transpose_a, rows(strip), depth(step));
  }
  /// With one step no sums need keeping, so every strip reuses the same warm memory.
  Block sums(int64_t strip) const {
    return {buffers_.sums + (steps_ > 1 ? strip * kStripRows * cols_ : 0), kStripRows, cols_};
  }

  void multiply_strip(int64_t step, int64_t strip, const Block& right) const {
    const Range own_rows = rows(strip);
    const Block left{buffers_.left, round_up(own_rows.size(), kBlockMultiple), right.rows};
    kernels().pack(left_source(step, strip), operands_.transpose_a, left_packing(arithmetic_),
                   left);
    const bool last_step = step == steps_ - 1;
    Upcoming upcoming;
    if (strip + 1 < strips_) {
      upcoming.add(left_source(step, strip + 1));
      if (steps_ > 1) upcoming.add(sums(strip + 1).corner(kStripRows, cols_));
    }
    if (last_step) upcoming.add(output_part(block_, operands_.c, own_rows));
    if (last_step && operands_.addend.data != operands_.c.data) {
      upcoming.add(output_part(block_, operands_.addend, own_rows));
    }
    kernels().multiply({arithmetic_, left, right, sums(strip), own_rows.size(), right.rows,
                        step > 0, upcoming.lines()});
    if (last_step) finish(block_, own_rows, sums(strip));
  }

  const MatmulBlock& block_;
  const Matmul& operands_;
  Arithmetic arithmetic_;
  PanelBuffers buffers_;
  int64_t cols_;
  int64_t steps_;
  int64_t strips_;
};

}  // namespace

int64_t matmul_scratch_words() { return PanelBuffers{Carver()}.carver.taken_words(); }

void multiply_in_panels(const MatmulBlock& block) { PanelTask(block).run(); }

}  // namespace tiercel::cpu
