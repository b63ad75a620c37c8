#pragma once

#include <nlohmann/json.hpp>

#include "tiercel/machine/rates.h"
#include "tiercel/schedule/recipe_placer.h"

namespace tiercel {

/// The simulated timeline of a step, and its memory over time. One group stands for all those
/// between the first and the last.
nlohmann::ordered_json charts_json(const RunSchedules& schedules, const Machine& machine);

}  // namespace tiercel
