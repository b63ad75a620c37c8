#pragma once

#include <cstdint>

namespace tiercel {

/// How far a run has got. The learning rate and the place in the data follow from `step`.
struct TrainingProgress {
  int64_t step = 0;     ///< The last that has ended, from 1.
  int64_t updates = 0;  ///< Steps that were not skipped, which is what AdamW counts.
  int64_t skipped_in_a_row = 0;
  double loss = 0;  ///< Of the last step that was not skipped.
};

}  // namespace tiercel
