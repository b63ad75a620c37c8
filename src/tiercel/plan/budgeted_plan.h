#pragma once

#include "tiercel/job/train_options.h"
#include "tiercel/machine/profile.h"
#include "tiercel/plan/budget/arena_budget.h"
#include "tiercel/plan/search/planner.h"

namespace tiercel {

struct BudgetedPlan {
  Plan plan;
  MemoryBudget budget;
  Arenas room;              ///< What the plan's arenas were allowed.
  int64_t probe_bytes = 0;  ///< What measuring took of the host's, before the arena was there.
};

/// It must not outlive the planner. `steps` may be unknown.
MemoryDemand demand_of_training(const TrainOptions& options, const Planner& planner,
                                int64_t checkpoint_buffer_bytes, std::optional<int64_t> steps);

/// Completes the profile and plans a run of `steps` within the user's limits. All ranks call it,
/// and all throw a UserError if the memory, the device memory or the paths of any are too small.
BudgetedPlan plan_within_budget(const TrainOptions& options, const Planner& planner,
                                int64_t checkpoint_buffer_bytes, const Hardware& hardware,
                                Profile& profile, int64_t steps);

}  // namespace tiercel
