#include "tiercel/device/cuda_loader.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>

#include "tiercel/comm/job.h"
#include "tiercel/comm/module_loader.h"
#include "tiercel/device/cuda_driver.h"
#include "tiercel/device/cuda_libraries.h"
#include "tiercel/device/cuda_module.h"

#ifndef TIERCEL_CUDA_BUILD_FOLDER
#define TIERCEL_CUDA_BUILD_FOLDER ""
#endif

namespace tiercel {
namespace {

constexpr ModuleName kCudaModule{"libtiercel_cuda.so", "TIERCEL_CUDA_MODULE",
                                 TIERCEL_CUDA_BUILD_FOLDER};
constexpr int kAmpere = 8;
constexpr const char* kHowToBuild =
    "Install the CUDA toolkit, put its nvcc on PATH, then build and install Tiercel again";

struct Probe {
  CudaStatus status;
  std::vector<GpuFacts> gpus;
  const CudaModule* module = nullptr;
};

bool is_supported(const GpuFacts& gpu) { return gpu.major >= kAmpere; }

std::string too_old(const GpuFacts& gpu) {
  return fmt::format("the {} has compute capability {}.{}, and Tiercel needs 8.0 (Ampere) or later",
                     gpu.name, gpu.major, gpu.minor);
}

/// Fills in all of `probe` but the reason, which it returns.
std::string find_obstacle(Probe& probe) {
  const auto path = find_module(kCudaModule);
  std::error_code ignored;
  probe.status.built = path && std::filesystem::exists(*path, ignored);

  const DriverFacts driver = ask_cuda_driver();
  probe.gpus = driver.gpus;
  probe.status.gpus = static_cast<int>(driver.gpus.size());
  if (driver.gpus.empty()) return driver.absence;
  const auto gpu = std::ranges::find_if(driver.gpus, is_supported);
  if (gpu == driver.gpus.end()) return too_old(driver.gpus.front());
  probe.status.gpu_present = true;
  probe.status.gpu_name = gpu->name;

  if (!path) return fmt::format("this copy of Tiercel was built without CUDA. {}", kHowToBuild);
  const ModuleEntry entry = load_module(*path, CudaModule::kEntryPoint, RTLD_LOCAL);
  if (entry.function == nullptr) {
    std::string missing = explain_missing_library(entry);
    if (!missing.empty()) return missing;
    return fmt::format("the CUDA module could not be loaded ({}). {}", entry.failure, kHowToBuild);
  }
  probe.module = reinterpret_cast<const CudaModule* (*)()>(entry.function)();
  // A driver runs the machine code of every toolkit of its major version.
  if (probe.module->cuda_version / 1000 > driver.cuda_version / 1000) {
    return fmt::format(
        "Tiercel was built with CUDA {0}, but NVIDIA's driver only runs CUDA {1}. Update the "
        "driver, or build Tiercel with CUDA {1}",
        probe.module->cuda_version / 1000, driver.cuda_version / 1000);
  }
  std::string failure = load_late_libraries(entry);
  if (failure.empty()) probe.status.libraries = library_versions(entry);
  return failure;
}

Probe run_probe() {
  Probe probe;
  probe.status.reason = find_obstacle(probe);
  probe.status.usable = probe.status.reason.empty();
  return probe;
}

int choose_gpu(int gpus, int host_rank, int host_ranks) {
  if (host_ranks <= gpus) return host_rank;
  // Slurm can show each task its own GPU alone. Forming the grid checks that they differ.
  if (gpus == 1 && std::getenv("SLURM_STEP_GPUS") != nullptr) return 0;
  throw UserError(
      "each rank needs a GPU of its own, but this host has {0} ranks and shows {1}. Start at most "
      "{1} here, list more GPUs in CUDA_VISIBLE_DEVICES, or give --device cpu",
      host_ranks, gpus);
}

}  // namespace

CudaStatus probe_cuda() { return run_probe().status; }

std::unique_ptr<Device> open_cuda_device(int host_rank, int host_ranks,
                                         const std::filesystem::path& tuning_folder) {
  const Probe probe = run_probe();
  if (!probe.status.usable) throw UserError("cannot train on a GPU: {}", probe.status.reason);
  const int gpu = choose_gpu(probe.status.gpus, host_rank, host_ranks);
  if (!is_supported(probe.gpus.at(gpu))) {
    throw UserError("{}. Leave it out of CUDA_VISIBLE_DEVICES", too_old(probe.gpus[gpu]));
  }
  return probe.module->open({gpu, tuning_folder, default_collective_timeout_seconds()});
}

}  // namespace tiercel
