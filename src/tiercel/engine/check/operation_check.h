#pragma once

#include "tiercel/backend/backend.h"
#include "tiercel/comm/grid.h"
#include "tiercel/device/device.h"
#include "tiercel/engine/check/findings.h"

// These checks need an idle device, use its events 0 and 1, and take 8 MiB of host memory and 4 MiB
// of device memory besides the back ends' workspaces.

namespace tiercel {

/// Runs every operation on the device and on `cpu`, in both precisions, at ragged shapes and at
/// those that the device's libraries take.
void compare_operations(Device& device, Backend& cpu, Findings& findings);

/// The same, ending in a RunError that lists every mismatch.
void check_operations(Device& device, Backend& cpu);

/// Runs each collective on each axis that has several ranks. All ranks call it, after
/// `Device::form_grid`. A RunError lists the wrong results on the ranks that saw them, only after
/// the last collective so that no other rank is left waiting.
void check_collectives(Device& device, const Grid& grid);

}  // namespace tiercel
