#pragma once

#include <memory>

#include "tiercel/passes/paper_job.h"
#include "tiercel/plan/search/planner.h"

namespace tiercel {

double seconds_in_endless_memory(const std::shared_ptr<const Program>& step,
                                 const Machine& machine);

/// About what the rows of a layer's experts take at once, where they stay in place and each rank of
/// Z sends a micro-batch of so many `rows`.
double pooled_rows_bytes(const JobShape& shape, int64_t rows);

/// About what a step takes on `shape`'s grid. It simulates the real programs of one and two layers
/// of each kind without placing them, and extends their time and memory to all layers. Of the pins,
/// it heeds the micro-batch and the group.
double sketch_seconds(const JobShape& shape, const Arenas& arenas, const Machine& machine,
                      const Pins& pins = {});

}  // namespace tiercel
