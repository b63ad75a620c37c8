#pragma once

#include <array>
#include <vector>

#include "tiercel/schedule/schedule.h"

namespace tiercel {

/// The room that a step takes in a tier of memory and in the one below, by ChunkKind. State is
/// counted at its home, and activations at their peak.
struct Footprint {
  std::array<int64_t, 4> memory_bytes{};
  std::array<int64_t, 4> storage_bytes{};
  int64_t stored_chunks = 0;  ///< A bound on how many are on storage at once.

  Footprint() = default;
  Footprint(const Usage& step, const Placement& placement);

  int64_t total_storage_bytes() const;
};

/// What a step cannot help holding somewhere: weights, optimizer state, what its groups carry, and
/// the larger of the gradients and of what the forward pass leaves for the backward pass.
int64_t held_bytes(const Program& step);

/// The bytes in a tier by ChunkKind, at the fullest moment of a stretch of operations.
struct MemorySample {
  int64_t operation = 0;
  std::array<int64_t, 4> bytes{};
};
using MemoryCurve = std::vector<MemorySample>;

/// A few hundred samples at most.
MemoryCurve memory_curve(const Usage& step, const Placement& placement);

}  // namespace tiercel
