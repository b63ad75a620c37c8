#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "tiercel/program/program.h"

namespace tiercel {

/// The same for operations that do the same work on operands of the same shapes.
uint64_t signature_of(const Operation& operation);

struct Processor {
  double flops_per_second = 1e11;  ///< Of a large matmul.
  double memory_bytes_per_second = 1e10;
  double launch_seconds = 3e-6;
  /// What operations were seen to take, by signature.
  std::map<uint64_t, double> timed_seconds;
  /// For shapes that were not timed: the timed ones' seconds over their modelled ones, by name.
  std::map<std::string, double, std::less<>> slowness;

  /// From the three rates alone.
  double modelled_seconds(const Operation& operation) const;
  double seconds(const Operation& operation) const;
};

/// What a rank gets within one group of ranks.
struct Link {
  double gathered_bytes_per_second = 1e9;  ///< Sent by each rank, like the next.
  double reduced_bytes_per_second = 1e9;
  double latency_seconds = 5e-5;
  double host_load = 0;  ///< The part of the host's speed that a collective takes while it runs.
};

/// `size` ranks that are `stride` apart, as on an axis of a grid.
struct RankGroup {
  int stride = 1;
  int size = 1;

  static RankGroup on(const Grid& grid, Axis axis) { return {grid.stride(axis), grid.size(axis)}; }
  friend auto operator<=>(const RankGroup&, const RankGroup&) = default;
};

/// AxoNN's model: a group that crosses hosts shares the network with the groups inside it.
struct Network {
  int ranks_per_host = 1;
  std::map<RankGroup, Link> groups;  ///< Where a group's own rates are known.
  Link within_host;
  Link between_hosts;  ///< For one group with the network to itself.
  double seconds_per_peer = 2e-6;

  bool crosses_hosts(RankGroup group) const {
    return ranks_per_host % (group.stride * group.size) != 0;
  }
  Link link(RankGroup group) const;
  /// With the network to itself.
  double seconds(const Operation& collective, const Grid& grid) const;
};

struct StorageRates {
  double read_bytes_per_second = 1e9;
  double write_bytes_per_second = 1e9;
  double mixed_bytes_per_second = 1e9;  ///< Reads plus writes, while both are under way.

  /// With the rate of a path that is no faster for doing both at once.
  static StorageRates taking_turns(double read, double write) {
    return {read, write, 2 / (1 / read + 1 / write)};
  }
  StorageRates scaled(double factor) const {
    return {read_bytes_per_second * factor, write_bytes_per_second * factor,
            mixed_bytes_per_second * factor};
  }
};

/// One rank's part of the paths.
struct Storage {
  StorageRates rates;  ///< Of all paths together.
  std::vector<StorageRates> paths;
  double host_seconds_per_byte = 0;  ///< What checksums and the kernel take from computation.
  int64_t capacity_bytes = std::numeric_limits<int64_t>::max();
  bool sustained = false;  ///< Whether the rates are those of a real run.
};

/// The rates that one rank gets from its hardware.
struct Machine {
  Processor host;
  Processor device;
  double copied_bytes_per_second = 1e10;  ///< Between those two, each way.
  Storage storage;
  Network network;
};

}  // namespace tiercel
