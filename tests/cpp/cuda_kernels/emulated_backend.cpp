#include "cuda_kernels/emulated_backend.h"

#include <cstring>
#include <new>
#include <vector>

#include "cuda_kernels/documented_cudnn.h"
#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/backend/cuda/fused_attention.h"
#include "tiercel/backend/cuda/kernels/kernel_backend.h"
#include "tiercel/core/error.h"

namespace tiercel::testing {
namespace {

std::shared_ptr<std::byte> allocate_poisoned(int64_t bytes) {
  constexpr std::align_val_t kAlignment{256};
  auto* memory = static_cast<std::byte*>(::operator new(bytes, kAlignment));
  std::memset(memory, 0xFF, bytes);
  return {memory, [](std::byte* owned) { ::operator delete(owned, kAlignment); }};
}

class EmulatedBackend final : public cuda::KernelBackend {
 public:
  EmulatedBackend() : KernelBackend(nullptr, /*multiprocessors=*/2, allocate_poisoned) {}

  void multiply(const Matmul& operands) override {
    // cuBLASLt alone ever meets an addend in bf16.
    if (operands.addend && operands.addend.dtype == DType::bf16) return cpu_->matmul(operands);
    std::vector<float> values(operands.c.size());
    Matmul plain = operands;
    plain.c = Tensor::dense(values.data(), DType::f32, operands.c.rows, operands.c.cols);
    plain.bias = plain.addend = {};
    cpu_->matmul(plain);
    write_sum(plain.c, operands.bias, operands.addend, operands.c);
  }

  void attention(const Attention& operands) override {
    if (!try_tiles(operands, {})) KernelBackend::attention(operands);
  }

  void attention_backward(const Attention& operands, const AttentionGradients& gradients) override {
    if (!try_tiles(operands, gradients)) KernelBackend::attention_backward(operands, gradients);
  }

 private:
  /// Short rows stay with our own kernel, which needs the cases.
  bool try_tiles(const Attention& operands, const AttentionGradients& gradients) {
    constexpr size_t kScratchBytes = size_t{1} << 22;
    if (operands.row_length <= 1024 || !cuda::sdpa_shape(operands, gradients)) return false;
    const std::shared_ptr<std::byte> scratch = allocate_poisoned(kScratchBytes);
    const bool ran = fused_.try_run(operands, gradients, {scratch.get(), kScratchBytes});
    TIERCEL_ASSERT(ran);
    return true;
  }

  std::unique_ptr<Backend> cpu_ = make_cpu_backend({});
  DocumentedCudnn cudnn_;
  cuda::FusedAttention fused_{cudnn_, nullptr};
};

}  // namespace

std::unique_ptr<Backend> make_emulated_backend() { return std::make_unique<EmulatedBackend>(); }

}  // namespace tiercel::testing
