#pragma once

#include <string>

#include "tiercel/job/observer.h"
#include "tiercel/plan/forecast/advice.h"

namespace tiercel {

/// A plan as docs/planning.md describes it, in JSON.
struct PlanRecord {
  const RunPlan& report;
  const JobShape& shape;
  const Plan& plan;
  const Machine& machine;
  std::string cluster;  ///< Empty if the machine was measured.

  /// Without an outlook, the step's timeline and memory are left out too.
  std::string json(const Outlook* outlook = nullptr) const;
};

}  // namespace tiercel
