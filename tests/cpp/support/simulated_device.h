#pragma once

#include <memory>

#include "tiercel/device/device.h"

namespace tiercel::testing {

struct SimulatedDeviceOptions {
  uint64_t seed = 1;  ///< Of the delays.
  int64_t memory_bytes = int64_t{1} << 30;
  /// What computes, so that a test can make it wrong. By default, the CPU on one thread.
  std::shared_ptr<Backend> backend;
};

/// A Device that is as unforgiving as a real one. Each stream is a thread with random delays, the
/// host crashes if it touches a device address, the device refuses a host address, and new memory
/// and the targets of unfinished copies are full of NaNs. Collectives go through the job.
std::unique_ptr<Device> make_simulated_device(const SimulatedDeviceOptions& options = {});

}  // namespace tiercel::testing
