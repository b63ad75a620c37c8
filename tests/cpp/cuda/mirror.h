#pragma once

#include <memory>

#include "tiercel/device/device.h"

namespace tiercel::testing {

/// Waits for the stream's work so far, and throws its error.
void finish(Device& device, Stream stream);

/// A device's back end, for tensors in host memory. Each operation copies its operands to the
/// device and back, with their alignment, their overlaps and whatever lies between their rows.
/// Null without a device, since a fixture is made before its test is skipped.
std::unique_ptr<Backend> mirror(const std::shared_ptr<Device>& device);

}  // namespace tiercel::testing
