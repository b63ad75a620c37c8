#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tiercel/machine/profile.h"
#include "tiercel/plan/search/planner.h"
#include "tiercel/schedule/executor/run_state.h"

namespace tiercel {

/// Compares a run's steps with its plan, and tells the profile what the machine has sustained.
class PlanWatch {
 public:
  /// Both must outlive it.
  PlanWatch(const Plan& plan, Profile& profile);
  ~PlanWatch();
  PlanWatch(const PlanWatch&) = delete;
  PlanWatch& operator=(const PlanWatch&) = delete;

  /// Takes the timeline of each step's last group. Gives a warning the first time that the steps
  /// have drifted far.
  std::optional<std::string> add(const Timeline& timeline, double seconds);

 private:
  ObservedStep average() const;
  std::string explain(double seconds) const;

  const Plan& plan_;
  Profile& profile_;
  bool warmed_up_ = false;
  bool warned_ = false;
  std::vector<double> recent_seconds_;
  int64_t steps_ = 0;  ///< That are in the next.
  ObservedStep sums_;
};

}  // namespace tiercel
