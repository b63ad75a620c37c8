#include "tiercel/backend/cpu/matmul.h"

#include <algorithm>

#include "tiercel/backend/cpu/cpu_operations.h"
#include "tiercel/backend/cpu/few_rows.h"
#include "tiercel/backend/cpu/kernels.h"
#include "tiercel/backend/cpu/matmul_plan.h"
#include "tiercel/core/error.h"

namespace tiercel::cpu {
namespace {

struct MatmulBuffers {
  Carver carver;
  const Blocking& blocking;
  float* right = carver.take(blocking.most_depth_words * blocking.most_cols);
  float* left = carver.take(blocking.strip_rows * blocking.most_depth_words);
  float* sums = carver.take(kMostSumWords);
};

/// The rows and columns of an operand after its transposition, still as they are stored.
Tensor stored_part(Tensor operand, bool transposed, Range rows, Range cols) {
  if (transposed) std::swap(rows, cols);
  return operand.slice_rows(rows).slice_cols(cols);
}

/// A block of the result, and the part of its depth that one step sums over.
class StepOperands {
 public:
  StepOperands(const Matmul& block, Range depth, const MatmulBuffers& buffers)
      : block_(block),
        depth_(depth),
        strip_rows_(buffers.blocking.strip_rows),
        sums_(buffers.sums) {}

  const Matmul& block() const { return block_; }
  Range depth() const { return depth_; }
  bool is_only_step() const { return depth_.size() == depth_of(block_); }
  int64_t strips() const { return ceil_div(block_.c.rows, strip_rows_); }
  int64_t padded_cols() const { return round_up(block_.c.cols, kColumnMultiple); }

  Range rows(int64_t strip) const { return piece({0, block_.c.rows}, strip_rows_, strip); }
  Tensor left(int64_t strip) const {
    return stored_part(block_.a, block_.transpose_a, rows(strip), depth_);
  }
  Tensor right() const {
    return stored_part(block_.b, block_.transpose_b, depth_, {0, block_.c.cols});
  }

  /// With one step no sums need keeping, so every strip reuses the same warm memory.
  Block sums(int64_t strip) const {
    const int64_t first_row = is_only_step() ? 0 : strip * strip_rows_;
    return {sums_ + first_row * padded_cols(), strip_rows_, padded_cols()};
  }

  Output output(int64_t strip) const {
    if (depth_.end < depth_of(block_)) return {};
    return {.target = block_.c.slice_rows(rows(strip)),
            .bias = block_.bias,
            .addend = block_.addend ? block_.addend.slice_rows(rows(strip)) : Tensor{},
            .scale = block_.scale};
  }

 private:
  const Matmul& block_;
  Range depth_;
  int64_t strip_rows_;
  float* sums_;
};

/// A step's right operand stays in the second-level cache while strips of the left pass by.
class MatmulStep {
 public:
  /// `next` is what this thread will probably do afterwards.
  MatmulStep(const StepOperands& own, const StepOperands& next, Arithmetic arithmetic,
             const MatmulBuffers& buffers)
      : own_(own),
        next_(next),
        arithmetic_(arithmetic),
        buffers_(buffers),
        strip_rows_(buffers.blocking.strip_rows),
        strips_(own.strips()),
        fetching_strips_(std::min(strips_, buffers.blocking.fetching_rows / strip_rows_)),
        words_(padded_words(own.depth().size(), arithmetic)) {}

  void run() const {
    const Block right{buffers_.right, words_, own_.padded_cols(), kernels().panel_columns};
    kernels().pack(own_.right(), own_.block().transpose_b, right_packing(arithmetic_), right);
    for (int64_t strip = 0; strip < strips_; ++strip) {
      const Upcoming upcoming = upcoming_after(strip);
      const Output written = own_.output(strip);
      kernels().multiply({.arithmetic = arithmetic_,
                          .left = left(strip),
                          .right = right,
                          .result = own_.sums(strip),
                          .rows = own_.rows(strip).size(),
                          .depth_words = words_,
                          .accumulate = own_.depth().begin > 0,
                          .upcoming = upcoming.lines(),
                          .output = written.target ? &written : nullptr});
    }
  }

 private:
  /// No depth at all is a product of zeros.
  static int64_t padded_words(int64_t depth, Arithmetic arithmetic) {
    return std::max(kBlockMultiple, round_up(words_for(depth, arithmetic), kBlockMultiple));
  }

  /// Whether the strip already is a block. Rows whose distance is a multiple of 2 KiB would evict
  /// each other from the first-level cache.
  bool is_block(Tensor source) const {
    const int64_t bytes = size_of(source.dtype);
    const int64_t stride_bytes = source.stride * bytes;
    const bool widened = source.dtype == DType::bf16 && arithmetic_ == Arithmetic::fp32;
    return !own_.block().transpose_a && !widened && source.rows == strip_rows_ &&
           source.cols * bytes == 4 * words_ && stride_bytes % kLineBytes == 0 &&
           stride_bytes % 2048 != 0 && reinterpret_cast<uintptr_t>(source.data) % kLineBytes == 0;
  }

  Block left(int64_t strip) const {
    const Tensor source = own_.left(strip);
    if (is_block(source)) {
      return {source.row<float>(0), source.rows, source.stride * size_of(source.dtype) / 4};
    }
    const Block packed{buffers_.left, round_up(own_.rows(strip).size(), kBlockMultiple), words_};
    kernels().pack(source, own_.block().transpose_a, left_packing(arithmetic_), packed);
    return packed;
  }

  Upcoming upcoming_after(int64_t strip) const {
    Upcoming upcoming;
    const bool is_last = strip + 1 == strips_;
    const StepOperands& step = is_last ? next_ : own_;
    const int64_t following = is_last ? 0 : strip + 1;
    if (step.strips() > 0) {
      upcoming.add(step.left(following));
      if (!step.is_only_step()) {
        upcoming.add(step.sums(following).corner(step.rows(following).size(), step.padded_cols()));
      }
      const Output written = step.output(following);
      upcoming.add(written.target);
      if (written.addend.data != written.target.data) upcoming.add(written.addend);
    }
    const int64_t turn = strip - (strips_ - fetching_strips_);
    if (turn >= 0 && next_.strips() > 0) {
      const Tensor right = next_.right();
      upcoming.add(right.slice_rows(even_part(right.rows, fetching_strips_, turn)));
    }
    return upcoming;
  }

  const StepOperands& own_;
  const StepOperands& next_;
  Arithmetic arithmetic_;
  const MatmulBuffers& buffers_;
  int64_t strip_rows_;
  int64_t strips_;
  int64_t fetching_strips_;
  int64_t words_;
};

}  // namespace

void check_shapes(const Matmul& operands) {
  const auto& [a, b, c, transpose_a, transpose_b, bias, addend, scale] = operands;
  TIERCEL_ASSERT(a.dtype == b.dtype);
  TIERCEL_ASSERT((transpose_a ? a.cols : a.rows) == c.rows);
  TIERCEL_ASSERT((transpose_b ? b.rows : b.cols) == c.cols);
  TIERCEL_ASSERT((transpose_a ? a.rows : a.cols) == (transpose_b ? b.cols : b.rows));
}

Matmul block_of(const Matmul& operands, const MatmulPart& part) {
  const Range depth{0, depth_of(operands)};
  Matmul block = operands;
  block.a = stored_part(operands.a, operands.transpose_a, part.rows, depth);
  block.b = stored_part(operands.b, operands.transpose_b, depth, part.cols);
  block.c = stored_part(operands.c, false, part.rows, part.cols);
  if (block.addend) block.addend = stored_part(operands.addend, false, part.rows, part.cols);
  if (block.bias) block.bias = operands.bias.slice_cols(part.cols);
  return block;
}

void multiply_block(const Matmul& block, const Matmul& next, Arithmetic arithmetic,
                    float* scratch) {
  if (has_few_rows(block, arithmetic)) return multiply_few_rows(block, next, arithmetic, scratch);
  const MatmulBuffers buffers{Carver(scratch), blocking_of(arithmetic)};
  const DepthSteps steps(depth_of(block), arithmetic);
  for (int64_t step = 0; step < steps.count(); ++step) {
    const StepOperands own(block, steps[step], buffers);
    const StepOperands following =
        step + 1 < steps.count()
            ? StepOperands(block, steps[step + 1], buffers)
            : StepOperands(next, DepthSteps(depth_of(next), arithmetic)[0], buffers);
    MatmulStep(own, following, arithmetic, buffers).run();
  }
}

int64_t matmul_scratch_words(Arithmetic arithmetic) {
  return MatmulBuffers{Carver(), blocking_of(arithmetic)}.carver.taken_words();
}

/// Of any size, an empty one too, in a fixed amount of memory.
void matmul(Workers& workers, const Matmul& operands) {
  check_shapes(operands);
  if (operands.c.size() == 0) return;
  const Arithmetic arithmetic = workers.arithmetic_for(operands.a.dtype);
  workers.reserve(matmul_scratch_words(arithmetic));
  const MatmulPlan plan(operands, arithmetic, workers.threads());
  workers.for_tasks(plan.tasks(), [&](int64_t task, float* scratch) {
    multiply_block(block_of(operands, plan.part(task)),
                   block_of(operands, plan.part(task + workers.threads())), arithmetic, scratch);
  });
}

}  // namespace tiercel::cpu
