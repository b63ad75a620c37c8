#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "tiercel/backend/cuda/cublas.h"
#include "tiercel/backend/matmul_choices.h"
#include "tiercel/backend/tuning_file.h"

namespace tiercel::cuda {

/// Runs products on cuBLASLt, each shape with the algorithm that was fastest on this machine.
class Multiplier {
 public:
  static constexpr int64_t kStagingBytes = int64_t{64} << 20;
  /// The library's workspace, and then room to stage fp32 sums.
  static constexpr int64_t kScratchBytes = Cublas::kWorkspaceBytes + kStagingBytes;
  static std::byte* staging(std::byte* scratch) { return scratch + Cublas::kWorkspaceBytes; }

  /// `machine` names the GPU and the library's version. An empty folder turns timing off.
  Multiplier(cudaStream_t stream, const std::filesystem::path& tuning_folder,
             const std::string& machine);

  /// False, with nothing done, if the library has no algorithm. Waits for the stream only the
  /// first time that it meets a large shape.
  bool try_run(const Matmul& operands, std::byte* scratch);
  MatmulChoices& run_choices() { return run_choices_; }

 private:
  using Algorithms = std::span<const cublasLtMatmulAlgo_t>;

  struct Choice {
    GemmDescriptors descriptors;
    std::optional<cublasLtMatmulAlgo_t> algorithm;
  };

  std::optional<cublasLtMatmulAlgo_t> choose(const Matmul& operands, std::byte* scratch);
  size_t fastest(const Matmul& operands, Algorithms algorithms, std::byte* scratch) const;

  cudaStream_t stream_;
  Cublas cublas_;
  MatmulChoices run_choices_;
  std::optional<TuningFile> tuning_file_;
  std::map<GemmShape, Choice> choices_;
};

}  // namespace tiercel::cuda
