#pragma once

#include <vector>

#include "tiercel/schedule/placement.h"

namespace tiercel {

/// By operation, whether a schedule runs it. It skips those of other groups, and those that decide
/// a selection of which it fetches nothing. So a GPU that holds all experts never waits for the
/// host.
std::vector<bool> running_operations(const Program& program, GroupRole role, const Placement& host,
                                     const Placement& device);

/// All groups of a step share one placement, so that each finds its chunks where the one before
/// left them. This takes out the transfers that serve only the operations which do not run: a
/// middle group, say, neither fetches the optimizer's state nor writes the weights back.
void drop_idle_transfers(const Program& program, GroupRole role, const std::vector<bool>& runs,
                         Placement& host, Placement& device);

}  // namespace tiercel
