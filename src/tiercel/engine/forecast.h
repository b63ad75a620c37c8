#pragma once

#include <string>

#include "tiercel/comm/communicator.h"
#include "tiercel/job/observer.h"
#include "tiercel/job/train_options.h"

namespace tiercel {

/// Plans the run that `train` would make of the options on this machine, without reading or
/// allocating any weights, and gives it as JSON with the advice and the charts. `tokens` and `out`
/// may be empty. Every rank of `job` calls it, and the first gets the result. It throws the
/// UserErrors that `train` would for options and budgets.
std::string forecast(const TrainOptions& options, Communicator& job, Observer& observer);

}  // namespace tiercel
