#pragma once

#include <cstdint>

#include "tiercel/job/settings.h"
#include "tiercel/passes/paper_job.h"
#include "tiercel/plan/search/search_space.h"

namespace tiercel {

/// The first rank's.
JobShape shape_of(const Settings& settings, bool has_device);
Pins pins_of(const TrainOptions& options);

/// Sets `settings.fill`, and returns the steps: from the data or the options, and else a round
/// number.
int64_t size_up_data(const TrainOptions& options, Settings& settings);

}  // namespace tiercel
