#pragma once

#include <span>

#include "tiercel/machine/measuring.h"
#include "tiercel/machine/typical_indices.h"

namespace tiercel {

/// Runs one of each kind of operation in `step` that `machine` has no time for, on scratch operands
/// of the real shapes, for a few seconds at most. One that is too large for that is left to the
/// model. `step` must come from a PaperJob, since its tasks are called. Returns whether any ran.
bool time_operations(const Program& step, RowPattern rows, const Hardware& hardware,
                     std::span<std::byte> scratch, int64_t device_bytes, Machine& machine);

/// Lets what is timed of `step` correct the model for other shapes of the same operations.
void derive_slowness(const Program& step, Machine& machine);

}  // namespace tiercel
