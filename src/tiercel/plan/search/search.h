#pragma once

#include <functional>

#include "tiercel/comm/communicator.h"
#include "tiercel/plan/search/search_space.h"
#include "tiercel/plan/search/step_cost.h"

namespace tiercel {

/// How many operations a search may place, in all. Counting them and not seconds keeps the ranks
/// in step, and makes the result a function of the rates.
struct Effort {
  int64_t descending = 0;  ///< While it changes one knob at a time.
  int64_t exhausting = 0;  ///< While it then goes through all settings that might still win.
};

struct Found {
  Setting setting{};
  /// Of the slowest rank, but for what is stored, which is this rank's. Infinite if nothing fits.
  StepCost cost;
};

struct SearchProblem {
  const SearchSpace& space;
  std::function<RunPrograms(const Recipe&)> programs;
  std::function<StepCost(const RecipePlacer&, const Setting&)> cost;
  const Machine& machine;
  Communicator& ranks;
};

/// Descends from `start` or the frugal setting a knob at a time, and then goes on by branch and
/// bound, so with effort enough it finds the least cost of all. It finds a setting that fits
/// whenever the leanest does. All ranks call it.
Found search(const SearchProblem& problem, const Setting& start, const Effort& effort);

}  // namespace tiercel
