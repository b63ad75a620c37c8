#pragma once

#include <string>

#include "tiercel/comm/communicator.h"
#include "tiercel/device/device.h"

namespace tiercel {

/// Why the first GPU fails its self-check, or nothing if it passes.
std::string gpu_check_failure();

/// Refuses, on all ranks, to train on devices that disagree with the CPU. Forms their grid.
void prepare_device(Device& device, Communicator& job, const Grid& grid);

}  // namespace tiercel
