#pragma once

#include "tiercel/plan/search/planner.h"

namespace tiercel {

/// Beyond this, planning takes longer than a user would wait.
inline constexpr int64_t kLargestPlannedGroup = 256;

/// A batching like `usual` with which nothing spills or waits, if sizes alone show one. No rate is
/// needed then. All ranks call it.
std::optional<Batching> resident_batching(const Planner& planner, const Batching& usual,
                                          const Arenas& arenas);

/// The smallest group that is about as fast as any, with the micro-batch of `usual` unless another
/// is clearly faster. It keeps to the planner's pins. All ranks call it.
Batching fastest_batching(const Planner& planner, const Batching& usual, const Arenas& arenas,
                          const Machine& machine);

}  // namespace tiercel
