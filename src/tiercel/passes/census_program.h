#pragma once

#include "tiercel/passes/step_program.h"

namespace tiercel {

/// Whether the job's steps need a census, if they have several groups.
inline bool has_router_loss(const TrainingJob& job) {
  return job.decoder.routers().layers > 0 && job.decoder.config().router_loss > 0;
}

/// A forward pass over the running group of a step, which adds to the loads in `ports.routers`.
/// With the routers' loss, a step of several groups first runs it for each, after the pending
/// update. `ports` must outlive the program.
Program make_census_program(const TrainingJob& job, const Batching& batching, StepPorts& ports);

}  // namespace tiercel
