#include "tiercel/backend/cpu/matmul_plan.h"

#include <algorithm>
#include <limits>

#include "tiercel/backend/cpu/instruction_set.h"

namespace tiercel::cpu {
namespace {

// The right operand of a step takes about half of the smallest second-level cache that goes with
// the instructions: 512 KiB with AVX2 or NEON, 1 MiB with AVX-512, and 2 MiB with AMX.
constexpr Blocking kNarrowVectors{
    .most_depth_words = 256,
    .most_cols = 256,
    .strip_rows = 48,
    .fetching_rows = 192,
    .left_cost = 12,
    .right_cost = 12,
    .least_piece_rows = 256,
    .most_few_rows = 48,
};
constexpr Blocking kWideVectors{
    .most_depth_words = 384,
    .most_cols = 384,
    .strip_rows = 48,
    .fetching_rows = 192,
    .left_cost = 12,
    .right_cost = 12,
    .least_piece_rows = 256,
    .most_few_rows = 48,
};
constexpr Blocking kTiles{
    .most_depth_words = 384,
    .most_cols = 576,
    .strip_rows = 64,
    .fetching_rows = 256,
    .left_cost = 100,
    .right_cost = 150,
    .least_piece_rows = 1024,
    .most_few_rows = 16,
};
constexpr int64_t kMostPieces = 4;

/// The fewest shares of which none is larger than `most`.
int64_t fewest_shares(int64_t size, int64_t unit, int64_t most) {
  return std::max<int64_t>(1, ceil_div(ceil_div(size, unit), most / unit));
}

int64_t values_in_word(Arithmetic arithmetic) { return arithmetic == Arithmetic::fp32 ? 1 : 2; }

}  // namespace

const Blocking& blocking_of(Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::bf16_tiles) return kTiles;
  return instruction_set().avx512 ? kWideVectors : kNarrowVectors;
}

Range share_of(int64_t size, int64_t unit, int64_t parts, int64_t index) {
  return even_part(ceil_div(size, unit), parts, index).scaled(unit).intersect({0, size});
}

DepthSteps::DepthSteps(int64_t depth, Arithmetic arithmetic)
    : depth_(depth),
      unit_(kBlockMultiple * values_in_word(arithmetic)),
      count_(fewest_shares(words_for(depth, arithmetic), kBlockMultiple,
                           blocking_of(arithmetic).most_depth_words)) {}

int64_t fewest_across(int64_t cols, const Blocking& blocking) {
  return fewest_shares(cols, kColumnMultiple, blocking.most_cols);
}

int64_t fewest_down(int64_t rows, int64_t block_cols, int64_t steps, const Blocking& blocking) {
  const int64_t most_rows = kMostSumWords / round_up(block_cols, kColumnMultiple);
  return steps > 1 ? fewest_shares(rows, blocking.strip_rows, most_rows) : 1;
}

double block_cost(int64_t rows, int64_t cols, const Blocking& blocking) {
  return static_cast<double>(rows * cols + blocking.left_cost * rows + blocking.right_cost * cols);
}

int64_t last_pieces(int64_t block_rows, int threads, const Blocking& blocking) {
  if (threads == 1) return 1;
  return std::clamp<int64_t>(block_rows / blocking.least_piece_rows, 1, kMostPieces);
}

MatmulPlan::MatmulPlan(const Matmul& operands, Arithmetic arithmetic, int threads)
    : blocking_(blocking_of(arithmetic)), rows_(operands.c.rows), cols_(operands.c.cols) {
  const int64_t steps = DepthSteps(depth_of(operands), arithmetic).count();
  const int64_t least_across = fewest_across(cols_, blocking_);
  const int64_t most_across =
      std::min(least_across + threads - 1, ceil_div(cols_, kColumnMultiple));
  double least_cost = std::numeric_limits<double>::infinity();
  for (int64_t across = least_across; across <= most_across; ++across) {
    const int64_t least_down = fewest_down(rows_, ceil_div(cols_, across), steps, blocking_);
    // With `threads` more to choose from, one count gives every thread as many blocks.
    const int64_t most_down =
        std::min(least_down + threads - 1, ceil_div(rows_, blocking_.strip_rows));
    for (int64_t down = least_down; down <= most_down; ++down) {
      const double estimate = cost(down, across, threads);
      if (estimate >= least_cost) continue;
      least_cost = estimate;
      down_ = down;
      across_ = across;
    }
  }
  whole_blocks_ = std::max<int64_t>(0, down_ * across_ - threads);
  pieces_ = last_pieces(rows_ / down_, threads, blocking_);
}

/// The time until the last thread finishes, for each word of depth.
double MatmulPlan::cost(int64_t down, int64_t across, int threads) const {
  const double largest = block_cost(share_of(rows_, blocking_.strip_rows, down, 0).size(),
                                    share_of(cols_, kColumnMultiple, across, 0).size(), blocking_);
  const auto rounds = static_cast<double>(ceil_div(down * across, threads));
  return largest + (rounds - 1) * block_cost(rows_ / down, cols_ / across, blocking_);
}

MatmulPart MatmulPlan::part(int64_t task) const {
  if (task >= tasks()) return {};
  const int64_t cut_blocks = down_ * across_ - whole_blocks_;
  const int64_t past_whole = task - whole_blocks_;
  const int64_t block = past_whole < 0 ? task : whole_blocks_ + past_whole % cut_blocks;
  Range rows = share_of(rows_, blocking_.strip_rows, down_, block / across_);
  if (past_whole >= 0) {
    rows = share_of(rows.size(), blocking_.strip_rows, pieces_, past_whole / cut_blocks)
               .shifted(rows.begin);
  }
  return {rows, share_of(cols_, kColumnMultiple, across_, block % across_)};
}

}  // namespace tiercel::cpu
