#pragma once

#include "tiercel/job/observer.h"
#include "tiercel/job/settings.h"
#include "tiercel/plan/budgeted_plan.h"

namespace tiercel {

/// Sums the ranks' plans up for the user. Every rank calls it.
RunPlan report_ranks(Communicator& job, const Settings& settings, const BudgetedPlan& planned,
                     int64_t steps);
/// The same, with the paths.
RunPlan report_plan(const Hardware& hardware, const Settings& settings, const BudgetedPlan& planned,
                    int64_t steps);

/// What decides which attention runs, on any rank of the grid.
Workload attention_workload(const Settings& settings);
/// For `RunPlan::attention`. A GPU takes seconds to find out.
std::string training_attention(const Hardware& hardware, const Settings& settings);

}  // namespace tiercel
