#pragma once

#include <vector>

#include "tiercel/job/observer.h"
#include "tiercel/output/checkpoint_folder.h"

namespace tiercel {

/// What a run will ask of the disk that holds one folder of checkpoints.
struct RoomNeeds {
  int64_t checkpoint_bytes = 0;
  int64_t saves = 0;
  int64_t keep = 1;
  /// How many of those in the folder stay. The rest, and what killed runs left, is removed first.
  int64_t inherited = 0;
  double share_of_ranks = 1;  ///< Those that write to this folder.
};

/// Throws a UserError unless the checkpoints fit beside the plan's scratch. The final model must
/// have claimed its space. If the run is too short for any, it warns if even one would not fit.
void require_room(const CheckpointFolder& folder, const RoomNeeds& needs, const RunPlan& plan,
                  Observer& observer);

}  // namespace tiercel
