#pragma once

#include <string>
#include <vector>

#include "tiercel/job/settings.h"
#include "tiercel/machine/profile.h"

namespace tiercel {

/// `paths` are those that the hardware's store was opened with.
Profile open_profile(const Settings& settings, const Hardware& hardware, int threads,
                     std::vector<std::string> paths);

/// The rates that ranking grids takes. All ranks call it, before their grid is formed.
void measure_for_layout(const Settings& settings, const Hardware& hardware, Profile& profile);

/// Replaces the usual grid, layout of experts and tile size by faster ones, unless the options pin
/// them. They change rounding, so the choice ignores the budgets and the paths, and is made once
/// for a job on a machine. All ranks call it, before their grid is formed.
void choose_layout(const TrainOptions& options, const Hardware& hardware, Profile& profile,
                   Settings& settings);

}  // namespace tiercel
