#pragma once

#include <filesystem>
#include <memory>

#include "tiercel/device/device.h"

namespace tiercel {

struct CudaOptions {
  int gpu = 0;  ///< Among the visible ones.
  std::filesystem::path tuning_folder;
  double collective_timeout_seconds = 0;
};

/// What libtiercel_cuda.so gives the library. Both must come from one build.
struct CudaModule {
  /// The name of a C function that returns a `const CudaModule*`.
  static constexpr const char* kEntryPoint = "tiercel_cuda_module_v1";

  int cuda_version = 0;  ///< Of the toolkit that built it: 1000 · major + 10 · minor.
  std::unique_ptr<Device> (*open)(const CudaOptions& options) = nullptr;
};

}  // namespace tiercel
