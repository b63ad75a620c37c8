#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "tiercel/device/device.h"

namespace tiercel {

struct CudaStatus {
  bool built = false;  ///< This copy of Tiercel has its CUDA module.
  /// The process sees a GPU that Tiercel supports. If that GPU is not `usable`, the user can mend
  /// it, and would not want to train on the CPU instead.
  bool gpu_present = false;
  bool usable = false;
  int gpus = 0;  ///< Those that CUDA_VISIBLE_DEVICES leaves.
  std::string gpu_name;
  /// The versions of cuBLAS, cuDNN and NCCL, if it is usable and was built with them.
  std::map<std::string, std::string> libraries;
  std::string reason;  ///< Why it is not usable, with any remedy. No capital and no full stop.
};

/// Costs one failed library search on a machine without NVIDIA's driver. With a GPU it starts the
/// driver and loads the module, which is $TIERCEL_CUDA_MODULE or libtiercel_cuda.so.
CudaStatus probe_cuda();

/// The GPU of the `host_rank`th of this host's ranks. Timed choices of algorithms are kept in
/// `tuning_folder`, and an empty one turns timing off. Throws a UserError if there is no such GPU.
std::unique_ptr<Device> open_cuda_device(int host_rank, int host_ranks,
                                         const std::filesystem::path& tuning_folder);

}  // namespace tiercel
