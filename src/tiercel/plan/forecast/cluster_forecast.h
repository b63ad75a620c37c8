#pragma once

#include <string>

#include "tiercel/job/train_options.h"
#include "tiercel/machine/cluster.h"

namespace tiercel {

/// Plans the run that `train` would make of the options on `ranks` of a cluster that is only
/// described, and gives it as JSON with the advice and the charts. `tokens` and `out` may be empty.
/// If the job cannot fit, the UserError names the memory, the storage or the ranks that would do.
std::string forecast(const TrainOptions& options, const Cluster& cluster, int ranks);

}  // namespace tiercel
