#pragma once

#include <functional>
#include <span>
#include <vector>

#include "tiercel/machine/measuring.h"

// Each probe overwrites its page-aligned `scratch`, which is at least kSmallestProbeBytes.

namespace tiercel {

double median(std::vector<double> values);
/// The processor time of all this process's threads so far.
double process_seconds();
void wait_for(Device& device, Stream stream);

Processor measure_host(Backend& cpu, DType precision, std::span<std::byte> scratch);
/// Its arithmetic, its memory and its link to the host, within `device_bytes` of its memory.
void measure_device(Device& device, DType precision, std::span<std::byte> scratch,
                    int64_t device_bytes, Machine& machine);

// All ranks call the rest, and measure at once whatever they share. What they say of the host's
// load is in seconds of one core.

/// The seconds of a collective on the slowest rank, given the bf16 values of each rank's part.
using CollectiveTimer = std::function<double(CollectiveKind, int64_t)>;
/// A group of so many ranks, with parts of up to `most` values.
Link measure_link(int64_t ranks, int64_t most, const CollectiveTimer& seconds);

/// The groups of a grid that is formed.
void measure_axes(const Hardware& hardware, const Grid& grid, std::span<std::byte> scratch,
                  int64_t device_bytes, Network& network);
/// Every group within a host and the smallest across hosts, over MPI. It forms grids of its own.
void measure_groups(Communicator& job, std::span<std::byte> scratch, Network& network);

/// Times reads, writes and both at once for about a second in all, as a step would make them.
/// `storage` comes from `measure_storage`, and stays as it is if a path fails or has no room.
void time_storage(ChunkStore& store, Communicator& job, std::span<std::byte> scratch,
                  Storage& storage);

}  // namespace tiercel
