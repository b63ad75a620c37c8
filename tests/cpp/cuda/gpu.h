#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <memory>

#include "tiercel/device/cuda_loader.h"

namespace tiercel::testing {

/// Marks the running test as skipped, or as failed under TIERCEL_REQUIRE_GPU. Called from a
/// fixture's constructor, that keeps the test's body from running.
inline void lack_gpu(const std::string& reason) {
  if (std::getenv("TIERCEL_REQUIRE_GPU") != nullptr) FAIL() << reason;
  GTEST_SKIP() << "Needs a GPU: " << reason;
}

/// The first GPU, or null after lack_gpu.
inline std::shared_ptr<Device> open_gpu(const std::filesystem::path& tuning_folder = {}) {
  static const CudaStatus status = probe_cuda();
  if (status.usable) return open_cuda_device(0, 1, tuning_folder);
  lack_gpu(status.reason);
  return nullptr;
}

}  // namespace tiercel::testing
