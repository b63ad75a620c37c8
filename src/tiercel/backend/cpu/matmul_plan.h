#pragma once

#include "tiercel/backend/cpu/blocks.h"
#include "tiercel/backend/operations.h"

namespace tiercel::cpu {

/// How one kind of kernel fits its work to the caches.
struct Blocking {
  int64_t most_depth_words;
  int64_t most_cols;
  /// The rows of the left operand that are packed at a time.
  int64_t strip_rows;
  /// While this many last rows of a step are multiplied, the next step's right operand is fetched.
  int64_t fetching_rows;
  /// What bringing a word of each operand costs, in multiply-adds of words.
  int64_t left_cost;
  int64_t right_cost;
  /// Every piece of a block packs the right operand again, which fewer rows would not repay.
  int64_t least_piece_rows;
  /// Up to this many rows take the path of few_rows.h.
  int64_t most_few_rows;
};

const Blocking& blocking_of(Arithmetic arithmetic);

/// The sums that a thread can keep from one step to the next.
inline constexpr int64_t kMostSumWords = int64_t{1088} * 576;

/// Part `index` of `parts` nearly equal ones, which begin at multiples of `unit`.
Range share_of(int64_t size, int64_t unit, int64_t parts, int64_t index);

inline int64_t depth_of(const Matmul& operands) {
  return operands.transpose_a ? operands.a.rows : operands.a.cols;
}

/// A block of the result sums over the depth a step at a time. Only the steps bear on how sums
/// round, and they follow from the depth and the kernel alone.
class DepthSteps {
 public:
  DepthSteps(int64_t depth, Arithmetic arithmetic);

  int64_t count() const { return count_; }
  Range operator[](int64_t step) const { return share_of(depth_, unit_, count_, step); }

 private:
  int64_t depth_;
  int64_t unit_;
  int64_t count_;
};

/// The fewest blocks that the buffers allow across a result's columns, and then down its rows.
int64_t fewest_across(int64_t cols, const Blocking& blocking);
int64_t fewest_down(int64_t rows, int64_t block_cols, int64_t steps, const Blocking& blocking);
/// The time of a block, for each word of depth.
double block_cost(int64_t rows, int64_t cols, const Blocking& blocking);
/// Into how many pieces one of the last blocks is cut by rows, so that threads of unequal speed
/// finish together.
int64_t last_pieces(int64_t block_rows, int threads, const Blocking& blocking);

/// A block of the result.
struct MatmulPart {
  Range rows;
  Range cols;
};

/// Cuts the result into blocks, each of which is a task.
class MatmulPlan {
 public:
  MatmulPlan(const Matmul& operands, Arithmetic arithmetic, int threads);

  int64_t tasks() const { return whole_blocks_ + (down_ * across_ - whole_blocks_) * pieces_; }
  /// Has no rows past the last task.
  MatmulPart part(int64_t task) const;

 private:
  double cost(int64_t down, int64_t across, int threads) const;

  Blocking blocking_;
  int64_t rows_;
  int64_t cols_;
  int64_t down_ = 1;
  int64_t across_ = 1;
  /// The blocks after these are each cut into pieces.
  int64_t whole_blocks_ = 0;
  int64_t pieces_ = 1;
};

}  // namespace tiercel::cpu
