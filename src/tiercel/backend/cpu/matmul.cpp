#include "tiercel/backend/cpu/matmul.h"

#include <algorithm>

#include "tiercel/backend/cpu/cpu_operations.h"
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

/// A step's right operand stays in the second-level cache while strips of the left pass by.
class MatmulStep {
 public:
  /// `next` is what this thread will probably do afterwards.
  MatmulStep(const Matmul& operands, const MatmulPlan& plan, const MatmulPart& part,
             const MatmulPart& next, float* scratch)
      : operands_(operands),
        plan_(plan),
        part_(part),
        next_(next),
        buffers_{Carver(scratch), plan.blocking()},
        strip_rows_(plan.blocking().strip_rows),
        strips_(ceil_div(part.rows.size(), strip_rows_)),
        fetching_strips_(std::min(strips_, plan.blocking().fetching_rows / strip_rows_)),
        depth_(operands.transpose_a ? operands.a.rows : operands.a.cols),
        words_(padded_words(part.depth.size(), plan.arithmetic())) {}

  void run() const {
    const Arithmetic arithmetic = plan_.arithmetic();
    const Block right{buffers_.right, words_, padded_cols(part_), kernels().panel_columns};
    kernels().pack(right_source(part_), operands_.transpose_b, right_packing(arithmetic), right);
    for (int64_t strip = 0; strip < strips_; ++strip) {
      const Upcoming upcoming = upcoming_after(strip);
      const Output written = output(part_, strip);
      kernels().multiply({.arithmetic = arithmetic,
                          .left = left(strip),
                          .right = right,
                          .result = sums(part_, strip),
                          .rows = rows(part_, strip).size(),
                          .depth_words = words_,
                          .accumulate = part_.depth.begin > 0,
                          .upcoming = upcoming.lines(),
                          .output = written.target ? &written : nullptr});
    }
  }

 private:
  /// No depth at all is a product of zeros.
  static int64_t padded_words(int64_t depth, Arithmetic arithmetic) {
    return std::max(kBlockMultiple, round_up(words_for(depth, arithmetic), kBlockMultiple));
  }
  static int64_t padded_cols(const MatmulPart& part) {
    return round_up(part.cols.size(), kColumnMultiple);
  }

  Range rows(const MatmulPart& part, int64_t strip) const {
    return piece(part.rows, strip_rows_, strip);
  }
  Tensor left_source(const MatmulPart& part, int64_t strip) const {
    return stored_part(operands_.a, operands_.transpose_a, rows(part, strip), part.depth);
  }
  Tensor right_source(const MatmulPart& part) const {
    return stored_part(operands_.b, operands_.transpose_b, part.depth, part.cols);
  }

  /// With one step no sums need keeping, so every strip reuses the same warm memory.
  Block sums(const MatmulPart& part, int64_t strip) const {
    const int64_t first_row = plan_.steps() > 1 ? strip * strip_rows_ : 0;
    return {buffers_.sums + first_row * padded_cols(part), strip_rows_, padded_cols(part)};
  }

  Output output(const MatmulPart& part, int64_t strip) const {
    if (part.depth.end < depth_) return {};
    const auto own = [&](Tensor tensor, Range own_rows) {
      return tensor ? tensor.slice_rows(own_rows).slice_cols(part.cols) : Tensor{};
    };
    return {.target = own(operands_.c, rows(part, strip)),
            .bias = own(operands_.bias, {0, 1}),
            .addend = own(operands_.addend, rows(part, strip)),
            .scale = operands_.scale};
  }

  /// Whether the strip already is a block. Rows whose distance is a multiple of 2 KiB would evict
  /// each other from the first-level cache.
  bool is_block(Tensor source) const {
    const int64_t bytes = size_of(source.dtype);
    const int64_t stride_bytes = source.stride * bytes;
    const bool widened = source.dtype == DType::bf16 && plan_.arithmetic() == Arithmetic::fp32;
    return !operands_.transpose_a && !widened && source.rows == strip_rows_ &&
           source.cols * bytes == 4 * words_ && stride_bytes % kLineBytes == 0 &&
           stride_bytes % 2048 != 0 && reinterpret_cast<uintptr_t>(source.data) % kLineBytes == 0;
  }

  Block left(int64_t strip) const {
    const Tensor source = left_source(part_, strip);
    if (is_block(source)) {
      return {source.row<float>(0), source.rows, source.stride * size_of(source.dtype) / 4};
    }
    const Block packed{buffers_.left, round_up(rows(part_, strip).size(), kBlockMultiple), words_};
    kernels().pack(source, operands_.transpose_a, left_packing(plan_.arithmetic()), packed);
    return packed;
  }

  Upcoming upcoming_after(int64_t strip) const {
    Upcoming upcoming;
    const bool is_last = strip + 1 == strips_;
    const MatmulPart& part = is_last ? next_ : part_;
    const int64_t following = is_last ? 0 : strip + 1;
    if (!part.rows.empty()) {
      upcoming.add(left_source(part, following));
      if (plan_.steps() > 1) {
        upcoming.add(sums(part, following).corner(strip_rows_, padded_cols(part)));
      }
      const Output written = output(part, following);
      upcoming.add(written.target);
      if (written.addend.data != written.target.data) upcoming.add(written.addend);
    }
    const int64_t turn = strip - (strips_ - fetching_strips_);
    if (turn >= 0 && !next_.rows.empty()) {
      const Tensor right = right_source(next_);
      upcoming.add(right.slice_rows(even_part(right.rows, fetching_strips_, turn)));
    }
    return upcoming;
  }

  const Matmul& operands_;
  const MatmulPlan& plan_;
  MatmulPart part_;
  MatmulPart next_;
  MatmulBuffers buffers_;
  int64_t strip_rows_;
  int64_t strips_;
  int64_t fetching_strips_;
  int64_t depth_;
  int64_t words_;
};

void check_shapes(const Matmul& operands) {
  const auto& [a, b, c, transpose_a, transpose_b, bias, addend, scale] = operands;
  TIERCEL_ASSERT(a.dtype == b.dtype);
  TIERCEL_ASSERT((transpose_a ? a.cols : a.rows) == c.rows);
  TIERCEL_ASSERT((transpose_b ? b.rows : b.cols) == c.cols);
  TIERCEL_ASSERT((transpose_a ? a.rows : a.cols) == (transpose_b ? b.cols : b.rows));
}

}  // namespace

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
    for (int64_t step = 0; step < plan.steps(); ++step) {
      const MatmulPart next = step + 1 < plan.steps() ? plan.part(task, step + 1)
                                                      : plan.part(task + workers.threads(), 0);
      MatmulStep(operands, plan, plan.part(task, step), next, scratch).run();
    }
  });
}

}  // namespace tiercel::cpu
