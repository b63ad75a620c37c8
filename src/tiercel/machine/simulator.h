#pragma once

#include <array>
#include <vector>

#include "tiercel/machine/rates.h"
#include "tiercel/schedule/schedule.h"

namespace tiercel {

/// What a step can wait for.
enum class Resource : uint8_t { cpu, gpu, gpu_link, storage, network };
inline constexpr std::array kResourceNames{"cpu", "gpu", "gpu_link", "storage", "network"};
using SecondsByResource = std::array<double, kResourceNames.size()>;

/// Seconds from the start of a schedule.
struct Span {
  double start = 0;
  double end = 0;
};

struct Duration {
  double seconds = 0;
  /// Along the chain of entries that ends last, each of which waited for the one before.
  SecondsByResource critical_seconds{};
  /// What the GPU, or the CPU of a job without one, would take if it never waited.
  double busy_seconds = 0;

  /// The largest part of that chain.
  Resource bottleneck() const;
};

struct Simulation : Duration {
  std::array<std::vector<Span>, kQueueCount> spans;  ///< By queue and entry.

  /// For how long a read or a write is under way.
  double storage_seconds() const;
};

/// Plays a schedule's queues and dependencies through. Entries that run at once share what they
/// both need: the paths, the network between hosts, and the host's cores.
Simulation simulate(const Schedule& schedule, const Machine& machine);
/// A prelude or a group starts when the one before it has ended.
Duration simulate(const StepSchedules& step, const Machine& machine);

/// The work of the busiest queue in all groups, which no placement of `program` can beat.
double least_seconds(const Program& program, const Machine& machine);

/// The time that any of the spans covers.
double covered_seconds(std::vector<Span> spans);

}  // namespace tiercel
