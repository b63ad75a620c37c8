#pragma once

#include <optional>

#include "tiercel/plan/search/layout_search.h"

namespace tiercel {

/// Expert parallelism, which is only costed: each rank of Z keeps its share of the experts, and the
/// tokens travel to them and back. Each figure is a sketch, on the grid that suits it best.
struct ExpertsInPlace {
  /// The sizes of messages are fixed, as in any schedule. No token may be dropped, so each has room
  /// for all of its sender's tokens.
  CostedGrid bounded;
  /// A message has just the tokens that chose one of its receiver's experts, which are used evenly.
  /// The host would have to wait for the routing to learn its size.
  CostedGrid exact;
};

/// On `shape`'s ranks. Nothing if the model has no experts, or if no grid has ranks on Z.
std::optional<ExpertsInPlace> sketch_experts_in_place(const JobShape& shape, const Arenas& arenas,
                                                      const Machine& machine, const Pins& pins);

}  // namespace tiercel
