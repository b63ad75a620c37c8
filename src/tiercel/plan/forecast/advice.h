#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tiercel/plan/forecast/hiding_batch.h"
#include "tiercel/plan/search/layout_search.h"

namespace tiercel {

/// The same job with one thing changed.
struct Alternative {
  std::string change;
  double speedup = 1;      ///< In tokens a second.
  double write_share = 1;  ///< Of what the plan writes to storage for the same tokens.
  std::string caveat;      ///< How it changes what is learned, if it does.
};

/// A plan, and what it was made for.
struct PlannedJob {
  JobShape shape;
  Pins pins;
  Arenas room;
  const Machine& machine;
  const Plan& plan;
  std::vector<CostedGrid> grids;  ///< Sketched, the plan's own among them.
};

struct Outlook {
  std::vector<Alternative> runners_up;  ///< What the planner could have chosen, the fastest first.
  std::vector<Alternative> advice;      ///< What only the user can change, the most helpful first.
  std::optional<HidingBatch> hiding_batch;
};

/// Plans each alternative anew, in miniature.
Outlook weigh_alternatives(const PlannedJob& job);

}  // namespace tiercel
