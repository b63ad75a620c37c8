#pragma once

#include <span>

#include "tiercel/machine/rates.h"
#include "tiercel/schedule/executor/hardware.h"
#include "tiercel/store/chunk_store.h"

namespace tiercel {

/// The least memory, in each tier, that measuring needs.
inline constexpr int64_t kSmallestProbeBytes = int64_t{3} << 20;

/// Measures all but storage in a fraction of a second. It overwrites the page-aligned `scratch`,
/// and takes up to `device_bytes` of any device for that time. All ranks call it.
Machine measure_machine(const Hardware& hardware, const Grid& grid, DType precision,
                        std::span<std::byte> scratch, int64_t device_bytes);

/// A first look at the paths, which also tells the store how to divide its writes.
void measure_storage(ChunkStore& store, std::span<std::byte> scratch, Machine& machine);

}  // namespace tiercel
