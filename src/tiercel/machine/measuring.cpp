#include "tiercel/machine/measuring.h"

#include <algorithm>

#include "tiercel/machine/probes.h"

namespace tiercel {

Machine measure_machine(const Hardware& hardware, const Grid& grid, DType precision,
                        std::span<std::byte> scratch, int64_t device_bytes) {
  Machine machine{.host = measure_host(hardware.cpu, precision, scratch)};
  if (hardware.device != nullptr) {
    measure_device(*hardware.device, precision, scratch, device_bytes, machine);
  }
  measure_axes(hardware, grid, scratch, device_bytes, machine.network);
  return machine;
}

void measure_storage(ChunkStore& store, std::span<std::byte> scratch, Machine& machine) {
  store.probe(scratch);
  Storage storage{.capacity_bytes = 0};
  double read_seconds = 0;
  double write_seconds = 0;
  // The paths work at once, so a byte takes as long as the slowest needs for its share.
  for (const PathStatus& path : store.paths()) {
    storage.paths.push_back(
        StorageRates::taking_turns(path.read_bytes_per_second, path.write_bytes_per_second));
    if (path.share <= 0) continue;
    storage.capacity_bytes += path.capacity_bytes;
    read_seconds = std::max(read_seconds, path.share / path.read_bytes_per_second);
    write_seconds = std::max(write_seconds, path.share / path.write_bytes_per_second);
  }
  if (read_seconds > 0) {
    storage.rates = StorageRates::taking_turns(1 / read_seconds, 1 / write_seconds);
  }
  machine.storage = storage;
}

}  // namespace tiercel
