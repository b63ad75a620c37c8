#pragma once

#include <filesystem>

#include "tiercel/device/device.h"

namespace tiercel {

/// Compares every operation and a tiny training run with the CPU's, in a few seconds. Throws a
/// RunError that lists every mismatch.
void check_device(Device& device);

/// The same, unless `cache_folder` records that this build has passed on such a device.
void check_device_once(Device& device, const std::filesystem::path& cache_folder);

}  // namespace tiercel
