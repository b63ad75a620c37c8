#pragma once

#include "tiercel/job/train_options.h"
#include "tiercel/plan/budget/least_memory.h"

namespace tiercel {

/// Opens no weights, and throws the UserErrors of the job's own checks.
LeastMemory least_for_training(const TrainOptions& options, const JobOutline& outline);

}  // namespace tiercel
