#pragma once

#include <cstdint>
#include <span>

namespace tiercel {

class Batches;
struct BatchOptions;

/// How full the rows of a run are on average, which decides what its steps cost. The default is
/// rows that are one document each, with a target for every token.
struct RowFill {
  double tokens = 1;  ///< As a share of all places in a step's rows, like the next.
  double targets = 1;
  double document = 1;  ///< The length of the average token's document, as a share of a row.
};

/// From a sample of the rows, and rounded, so that similar data shares its timings and plans.
RowFill measure_fill(const Batches& batches, const BatchOptions& options);

/// A row's tokens up to the last that is predicted. No loss depends on any after it.
int64_t used_length(std::span<const int32_t> targets);

}  // namespace tiercel
