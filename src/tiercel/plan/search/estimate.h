#pragma once

#include "tiercel/passes/paper_job.h"
#include "tiercel/plan/search/planner.h"

namespace tiercel {

struct EstimateOptions {
  int64_t layers = 4;  ///< Of the miniature; a job with no more is planned as it is.
  std::optional<Setting> start;
  Effort effort{.descending = 30'000};
};

/// The layers of a miniature whose step is quick to place, given the operations of the whole.
int64_t miniature_layers(int64_t layers, int64_t step_operations);

/// Plans a miniature of the job, with fewer layers of each kind and as much less vocabulary and
/// memory, and scales the cost up again. Its setting suits the job too. All of `ranks` call it.
Found estimate(const JobShape& shape, const Pins& pins, const Arenas& arenas,
               const Machine& machine, const EstimateOptions& options, Communicator& ranks);

}  // namespace tiercel
