#include "tiercel/backend/cuda/cuda_backend.h"

#include <algorithm>
#include <cstdlib>

#include "tiercel/core/error.h"

namespace tiercel::cuda {
namespace {

/// All that cuBLASLt's list of algorithms depends on.
std::string describe_machine(const cudaDeviceProp& gpu) {
  const size_t version = cublasLtGetVersion();
  return fmt::format("{} (sm_{}{}, {} multiprocessors), cuBLASLt {}.{}.{}", gpu.name, gpu.major,
                     gpu.minor, gpu.multiProcessorCount, version / 10000, version / 100 % 100,
                     version % 100);
}

bool cudnn_is_allowed() {
  const char* setting = std::getenv("TIERCEL_CUDNN");
  return setting == nullptr || std::string_view(setting) != "0";
}

}  // namespace

CudaBackend::CudaBackend(const cudaDeviceProp& gpu, cudaStream_t stream,
                         const AllocateWorkspace& allocate,
                         const std::filesystem::path& tuning_folder)
    : KernelBackend(stream, gpu.multiProcessorCount, allocate),
      machine_(describe_machine(gpu)),
      gpu_{static_cast<int64_t>(gpu.totalGlobalMem), gpu.major == 9},
      allocate_scratch_(allocate),
      multiplier_(stream, tuning_folder, machine_),
      cudnn_(cudnn_is_allowed() ? open_cudnn(stream) : nullptr) {
  if (cudnn_) fused_attention_.emplace(*cudnn_, stream);
}

std::string CudaBackend::description() const {
  return machine_ + (cudnn_ ? ", cuDNN " + cudnn_->version() : ", no cuDNN");
}

int64_t CudaBackend::workspace_bytes(const Workload& workload) const {
  return KernelBackend::workspace_bytes(workload) + scratch_bytes(workload);
}

void CudaBackend::reserve(const Workload& workload) {
  KernelBackend::reserve(workload);
  scratch(scratch_bytes(workload));
  is_reserved_ = true;
}

std::string CudaBackend::describe_attention(const Workload& workload) const {
  if (fused_attention_) return fused_attention_->describe(workload, gpu_);
  return describe_own_attention(cudnn_is_allowed() ? "the CUDA module was built without cuDNN"
                                                   : "TIERCEL_CUDNN=0 is set");
}

void CudaBackend::multiply(const Matmul& operands) {
  std::byte* memory = scratch(Multiplier::kScratchBytes);
  if ((!operands.bias || can_fuse_bias(operands)) && multiplier_.try_run(operands, memory)) return;
  for (const MatmulStep& step :
       with_separate_bias(operands, Multiplier::staging(memory), Multiplier::kStagingBytes)) {
    if (!multiplier_.try_run(step.product, memory)) {
      throw RunError(
          "cuBLASLt has no algorithm for the product {}. Try another version of CUDA, or give "
          "--device cpu",
          to_gemm(step.product).shape.key());
    }
    write_sum(step.product.c, step.bias, {}, step.target);
  }
}

void CudaBackend::attention(const Attention& operands) {
  if (!try_fused(operands, {})) KernelBackend::attention(operands);
}

void CudaBackend::attention_backward(const Attention& operands,
                                     const AttentionGradients& gradients) {
  if (!try_fused(operands, gradients)) KernelBackend::attention_backward(operands, gradients);
}

bool CudaBackend::try_fused(const Attention& operands, const AttentionGradients& gradients) {
  const int64_t bytes = attention_bytes({.dtype = operands.q.dtype,
                                         .row_length = operands.row_length,
                                         .head_dim = operands.head_dim,
                                         .group_size = operands.group_size,
                                         .caps_scores = operands.cap != 0});
  // A grid that splits some layers' groups of heads plans no room for cuDNN in the others.
  if (bytes == 0 || (is_reserved_ && bytes > scratch_size_)) return false;
  return fused_attention_->try_run(operands, gradients,
                                   {scratch(bytes), static_cast<size_t>(bytes)});
}

int64_t CudaBackend::attention_bytes(const Workload& workload) const {
  return cudnn_ ? attention_scratch_bytes(workload, gpu_) : 0;
}

int64_t CudaBackend::scratch_bytes(const Workload& workload) const {
  return std::max(Multiplier::kScratchBytes, attention_bytes(workload));
}

std::byte* CudaBackend::scratch(int64_t bytes) {
  if (bytes > scratch_size_) {
    scratch_size_ = 0;
    scratch_.reset();
    scratch_ = allocate_scratch_(bytes);
    scratch_size_ = bytes;
  }
  return scratch_.get();
}

}  // namespace tiercel::cuda
