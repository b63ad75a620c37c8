#pragma once

#include <span>

#include "tiercel/job/observer.h"
#include "tiercel/model/blocks/assembly.h"

namespace tiercel {

/// What the load-balancing loss multiplies each expert's load and summed probability by, in a step
/// of so many real tokens.
double balance_factor(const RouterCount& routers, int64_t tokens);

/// From the tallies of RouterPorts.
RouterMetrics router_metrics(const RouterCount& routers, int64_t tokens,
                             std::span<const float> tallies);

}  // namespace tiercel
