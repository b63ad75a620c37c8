#pragma once

#include <functional>

#include "tiercel/passes/row_scores.h"
#include "tiercel/passes/step_program.h"

namespace tiercel {

struct ScorePorts {
  RowPort fill_row;
  /// Gets those of this rank's rows that have a target, in order. The ranks along X and Y get the
  /// same.
  std::function<void(const RowScores&)> take_scores;
};

/// One forward pass over a batch, which reads the weights and no other state. `ports` must outlive
/// the program.
Program make_score_program(const TrainingJob& job, int64_t micro_batch_rows,
                           const ScorePorts& ports);

/// Applies the pending update, which the next step would otherwise begin with.
Program make_update_program(const TrainingJob& job, const StepPorts& ports);

}  // namespace tiercel
