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
};

const Blocking& blocking_of(Arithmetic arithmetic);

/// The sums that a thread can keep from one step to the next.
inline constexpr int64_t kMostSumWords = int64_t{1088} * 576;

/// A block of the result and the depth that it sums over.
struct MatmulPart {
  Range rows;
  Range cols;
  Range depth;
};

/// Each block of the result is a task, which sums over the depth a step at a time. Only the steps
/// bear on how sums round, and they follow from the depth and the kernel alone.
class MatmulPlan {
 public:
  MatmulPlan(const Matmul& operands, Arithmetic arithmetic, int threads);

  Arithmetic arithmetic() const { return arithmetic_; }
  const Blocking& blocking() const { return blocking_; }

  int64_t tasks() const { return whole_blocks_ + (down_ * across_ - whole_blocks_) * pieces_; }
  int64_t steps() const { return steps_; }
  /// Has no rows past the last task.
  MatmulPart part(int64_t task, int64_t step) const;

 private:
  double cost(int64_t down, int64_t across, int threads) const;

  Arithmetic arithmetic_;
  Blocking blocking_;
  int64_t rows_;
  int64_t cols_;
  int64_t depth_;
  int64_t steps_ = 1;
  int64_t down_ = 1;
  int64_t across_ = 1;
  /// The blocks after these are each cut into pieces by rows, so that threads of unequal speed
  /// finish together.
  int64_t whole_blocks_ = 0;
  int64_t pieces_ = 1;
};

}  // namespace tiercel::cpu
