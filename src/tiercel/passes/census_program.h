#pragma once

#include "tiercel/passes/step_program.h"

namespace tiercel {

/// A forward pass over the running group of a step, which adds to the loads in `ports.routers`.
/// With the routers' loss, a step of several groups first runs it for each, after the pending
/// update. `ports` must outlive the program.
Program make_census_program(const TrainingJob& job, const Batching& batching, StepPorts& ports);

}  // namespace tiercel
