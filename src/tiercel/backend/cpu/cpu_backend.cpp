#include "tiercel/backend/cpu/cpu_backend.h"

#include <algorithm>
#include <cstring>

#include "tiercel/backend/cpu/attention.h"
#include "tiercel/backend/cpu/instruction_set.h"
#include "tiercel/backend/cpu/kernels.h"
#include "tiercel/backend/cpu/matmul.h"
#include "tiercel/core/error.h"

namespace tiercel {
namespace cpu {
namespace {

constexpr int64_t kCodeBytes = int64_t{2} << 20;
constexpr int64_t kStackBytes = int64_t{256} << 10;

Arithmetic bf16_arithmetic(const CpuOptions& options) {
  if (instruction_set().amx && !options.emulate_native_bf16) return Arithmetic::bf16_tiles;
  if (instruction_set().bf16) return Arithmetic::bf16_pairs;
  const bool emulate = options.emulate_native_bf16 && instruction_set().avx512;
  return emulate ? Arithmetic::emulated_bf16_pairs : Arithmetic::fp32;
}

int64_t scratch_words(const Workload& workload, Arithmetic bf16) {
  return std::max({matmul_scratch_words(Arithmetic::fp32), matmul_scratch_words(bf16),
                   attention_scratch_words(workload.head_dim),
                   attention_backward_scratch_words(workload.head_dim, workload.row_length),
                   2 * workload.widest_row});
}

void check_shapes(const Matmul& operands) {
  const auto& [a, b, c, transpose_a, transpose_b, bias, addend, scale] = operands;
  TIERCEL_ASSERT(a.dtype == b.dtype);
  TIERCEL_ASSERT((transpose_a ? a.cols : a.rows) == c.rows);
  TIERCEL_ASSERT((transpose_b ? b.rows : b.cols) == c.cols);
  TIERCEL_ASSERT((transpose_a ? a.rows : a.cols) == (transpose_b ? b.cols : b.rows));
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const CpuOptions& options)
      : bf16_arithmetic_(bf16_arithmetic(options)), workers_(options.threads) {}

  int64_t workspace_bytes(const Workload& workload) const override {
    const int64_t scratch_bytes =
        round_up(4 * scratch_words(workload, bf16_arithmetic_), kPageBytes);
    return kCodeBytes + workers_.threads() * (scratch_bytes + kStackBytes);
  }
  void reserve(const Workload& workload) override {
    workers_.reserve(scratch_words(workload, bf16_arithmetic_));
  }

  void zero(Tensor target) override {
    if (target.contiguous()) target = Tensor::dense(target.data, target.dtype, target.size(), 1);
    workers_.for_parts(target.rows, target.cols, [&](Range rows, float* /*scratch*/) {
      const int64_t run = target.contiguous() ? rows.size() : 1;
      for (int64_t row = rows.begin; row < rows.end; row += run) {
        const Tensor part = target.slice_rows({row, row + run});
        std::memset(part.data, 0, static_cast<size_t>(part.size() * size_of(part.dtype)));
      }
    });
  }
  void copy(Tensor source, Tensor target) override { kernels_.copy(workers_, source, target); }
  void add(Tensor source, Tensor target) override { kernels_.add(workers_, source, target); }
  void add_column_sums(Tensor source, Tensor sums) override {
    kernels_.add_column_sums(workers_, source, sums);
  }
  void add_squares(Tensor source, Tensor total) override {
    kernels_.add_squares(workers_, source, total);
  }

  void matmul(const Matmul& operands) override {
    check_shapes(operands);
    cpu::matmul(workers_, arithmetic_for(operands.a), operands);
  }

  void lookup(const Lookup& operands) override { kernels_.lookup(workers_, operands); }
  void lookup_backward(const Lookup& operands) override {
    kernels_.lookup_backward(workers_, operands);
  }

  void norm_sums(const Norm& norm) override { kernels_.norm_sums(workers_, norm); }
  void norm(const Norm& norm, Tensor bias, Tensor y) override {
    kernels_.norm(workers_, norm, bias, y);
  }
  void norm_backward_sums(const Norm& norm, Tensor dy) override {
    kernels_.norm_backward_sums(workers_, norm, dy);
  }
  void norm_backward(const Norm& norm, const NormGradients& gradients) override {
    kernels_.norm_backward(workers_, norm, gradients);
  }

  void rotate(const Rotation& operands) override { kernels_.rotate(workers_, operands); }

  void attention(const Attention& operands) override {
    cpu::attention(workers_, arithmetic_for(operands.q), operands);
  }
  void attention_backward(const Attention& operands, const AttentionGradients& gradients) override {
    cpu::attention_backward(workers_, arithmetic_for(operands.q), operands, gradients);
  }

  void activate(const Activation& operands, Tensor y) override {
    kernels_.activate(workers_, operands, y);
  }
  void activate_backward(const Activation& operands, Tensor dy) override {
    kernels_.activate_backward(workers_, operands, dy);
  }

  void loss_tile(const LossTile& tile, Tensor logits, Tensor state, bool first) override {
    kernels_.loss_tile(workers_, tile, logits, state, first);
  }
  void loss_merge(Tensor parts, Tensor state) override { kernels_.loss_merge(parts, state); }
  void loss_total(Tensor state, Tensor targets, Tensor total) override {
    kernels_.loss_total(state, targets, total);
  }
  void loss_tile_backward(const LossTile& tile, Tensor state, float scale) override {
    kernels_.loss_tile_backward(workers_, tile, state, scale);
  }

  void split_master(Tensor master, Tensor weights, Tensor remainder) override {
    kernels_.split_master(workers_, master, weights, remainder);
  }
  void join_master(Tensor weights, Tensor remainder, Tensor master) override {
    kernels_.join_master(workers_, weights, remainder, master);
  }
  void adamw(const AdamWUpdate& operands) override { kernels_.adamw(workers_, operands); }

 private:
  Arithmetic arithmetic_for(Tensor operand) const {
    return operand.dtype == DType::bf16 ? bf16_arithmetic_ : Arithmetic::fp32;
  }

  const Kernels& kernels_ = kernels();
  Arithmetic bf16_arithmetic_;
  Workers workers_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(const CpuOptions& options) {
  return std::make_unique<cpu::CpuBackend>(options);
}

}  // namespace tiercel
