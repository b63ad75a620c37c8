#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "tiercel/backend/backend.h"

struct CUstream_st;  // A cudaStream_t points to one.

namespace tiercel::cuda {

/// Gives device memory, aligned to 256 bytes. Releasing it must wait for the work that uses it,
/// as cudaFree does.
using AllocateWorkspace = std::function<std::shared_ptr<std::byte>(int64_t bytes)>;

/// Shared memory holds no more of an attention head.
inline constexpr int64_t kWidestHead = 512;

/// Every operation but matmul, as kernels of our own that are added to one stream of the current
/// device. No call waits for the device. A launch that fails is a RunError.
///
/// AdamW, `split_master` and `join_master` give the bits of a CPU with fused multiply-add. As on
/// the CPU, `Attention::log_sums` are natural logarithms of the sums of exp(scale · q · k).
class KernelBackend : public Backend {
 public:
  /// No result depends on the number of `multiprocessors`.
  KernelBackend(CUstream_st* stream, int multiprocessors, AllocateWorkspace allocate);

  /// Device memory.
  int64_t workspace_bytes(const Workload& workload) const override;
  /// Heads that are too wide are a UserError.
  void reserve(const Workload& workload) override;

#define TIERCEL_OPERATION(name, parameters, arguments) void name parameters override;
#include "tiercel/backend/operation_list.h"

 protected:
  /// Does `matmul`, which takes a library.
  virtual void multiply(const Matmul& operands) = 0;

  /// target = source + bias + addend, rounded once: the epilogue of a matmul that lacks one.
  /// `source` and `target` are real. The f32 row `bias` and the f32 `addend` are optional, and
  /// `target` may be `source` or `addend` itself.
  void write_sum(Tensor source, Tensor bias, Tensor addend, Tensor target);

 private:
  /// At least `bytes` of device memory, whose contents last until the next operation.
  std::byte* workspace(int64_t bytes);

  CUstream_st* stream_;
  int multiprocessors_;
  AllocateWorkspace allocate_;
  std::shared_ptr<std::byte> workspace_;
  int64_t workspace_size_ = 0;
};

}  // namespace tiercel::cuda
