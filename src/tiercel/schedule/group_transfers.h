#pragma once

#include "tiercel/schedule/placement.h"

namespace tiercel {

/// All groups of a step share one placement, so that each finds its chunks where the one before
/// left them. This takes out the transfers that serve only the operations which a group skips: a
/// middle group, say, neither fetches the optimizer's state nor writes the weights back.
void drop_idle_transfers(const Program& program, GroupRole role, Placement& host,
                         Placement& device);

}  // namespace tiercel
