#pragma once

#include <memory>
#include <optional>

#include "tiercel/engine/run/rank_trainer.h"
#include "tiercel/job/train_options.h"

namespace tiercel {

/// The rows that a training run evaluates on, one in each step of the result. Null if it has none.
/// All ranks call it, and throw the same UserError.
std::unique_ptr<Batches> open_held_out(const TrainOptions& options, const Settings& settings,
                                       Communicator& job, const Warn& warn);

/// Evaluates during training, when that is due. It does nothing for a trainer with no held-out
/// rows, and gives way to the observer's request to stop. All ranks make the same calls.
class HeldOutEvaluator {
 public:
  /// If the trainer has taken none of its `steps` yet, this evaluates at once and tells `observer`.
  HeldOutEvaluator(const TrainOptions& options, RankTrainer& trainer, Observer& observer,
                   int64_t steps, Executor::Poll poll);

  /// Adds to the figures of the step that has just run.
  void complete(StepMetrics& metrics);

 private:
  std::optional<Evaluation> evaluate();

  RankTrainer& trainer_;
  Observer& observer_;
  int64_t steps_;
  int64_t every_;
  Executor::Poll poll_;
  std::optional<Evaluation> initial_;
};

}  // namespace tiercel
