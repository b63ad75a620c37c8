#pragma once

#include <string>
#include <vector>

namespace tiercel {

struct GpuFacts {
  std::string name;
  int major = 0;  ///< Of the compute capability.
  int minor = 0;
};

struct DriverFacts {
  int cuda_version = 0;  ///< The latest that the driver runs: 1000 · major + 10 · minor.
  std::vector<GpuFacts> gpus;
  std::string absence;  ///< Why there are no `gpus`.
};

/// Asks NVIDIA's driver library, if there is one. Needs no CUDA toolkit, and makes no context.
DriverFacts ask_cuda_driver(const char* library = "libcuda.so.1");

}  // namespace tiercel
