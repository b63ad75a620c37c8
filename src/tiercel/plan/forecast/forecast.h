#pragma once

#include <string>

#include "tiercel/comm/communicator.h"
#include "tiercel/job/observer.h"
#include "tiercel/job/settings.h"
#include "tiercel/machine/cluster.h"

// Both plan the run that `train` would make of the options, without reading or allocating any
// weights, and give it as JSON with the advice and the charts. `tokens` and `out` may be empty.

namespace tiercel {

/// On this machine. Every rank of `job` calls it, and the first gets the result. It throws the
/// UserErrors that `train` would for options and budgets.
std::string forecast(const TrainOptions& options, Communicator& job, Observer& observer);

/// On `ranks` of a cluster that is only described. If the job cannot fit, the UserError names the
/// memory, the storage or the ranks that would do.
std::string forecast(const TrainOptions& options, const Cluster& cluster, int ranks);

/// Sets `settings.fill`, and returns the steps: from the data or the options, and else a round
/// number.
int64_t size_up_data(const TrainOptions& options, Settings& settings);

}  // namespace tiercel
