#pragma once

#include <functional>

#include "tiercel/comm/job.h"

namespace tiercel::testing {

/// From its call on, the rank's messages neither leave nor arrive, as if it had been suspended.
using FallSilent = std::function<void()>;

/// Runs a job whose ranks are threads, with the product's own collectives, time limits and
/// handling of failures. Only MPI is replaced. The ranks share a host. `rank_main` must not throw,
/// and calls `Job::fail` after an error.
void run_watched_thread_job(int ranks, const JobOptions& options,
                            const std::function<void(Job&, const FallSilent&)>& rank_main);

}  // namespace tiercel::testing
