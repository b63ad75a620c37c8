#include "tiercel/backend/cuda/kernels/kernel_backend.h"

#include <algorithm>
#include <utility>

#include "tiercel/backend/cuda/kernels/failure.h"
#include "tiercel/backend/cuda/kernels/workspace.h"
#include "tiercel/backend/cuda/memory_error.h"
#include "tiercel/core/error.h"

namespace tiercel::cuda {

void fail_kernel(const char* kernel, const char* reason) {
  throw RunError("The GPU could not start the kernel for {}: {}.", kernel, reason);
}

void fail_kernel_for_memory(const char* kernel) {
  throw GpuMemoryError(fmt::format("start the kernel for {}", kernel));
}

KernelBackend::KernelBackend(CUstream_st* stream, int multiprocessors, AllocateWorkspace allocate)
    : stream_(stream), multiprocessors_(multiprocessors), allocate_(std::move(allocate)) {}

int64_t KernelBackend::workspace_bytes(const Workload& workload) const {
  return std::max(kWorkspaceBytes, kMostPlannedHeads * workload.row_length * size_of(DType::f32));
}

void KernelBackend::reserve(const Workload& workload) {
  if (workload.head_dim > kWidestHead) {
    throw UserError(
        "This model's attention heads have a size of {}, and on a GPU the largest is {}. Give "
        "--device cpu.",
        workload.head_dim, kWidestHead);
  }
  workspace(KernelBackend::workspace_bytes(workload));
}

void KernelBackend::matmul(const Matmul& operands) { multiply(operands); }

std::byte* KernelBackend::workspace(int64_t bytes) {
  if (bytes > workspace_size_) {
    workspace_size_ = 0;
    workspace_.reset();
    workspace_ = allocate_(bytes);
    workspace_size_ = bytes;
  }
  return workspace_.get();
}

}  // namespace tiercel::cuda
