#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "tiercel/engine/inference_site.h"
#include "tiercel/job/device_choice.h"
#include "tiercel/job/settings.h"
#include "tiercel/job/warning_queue.h"
#include "tiercel/model/weights/weights.h"
#include "tiercel/passes/transfer_programs.h"
#include "tiercel/plan/budget/least_memory.h"
#include "tiercel/plan/budget/memory_budget.h"
#include "tiercel/schedule/executor/executor.h"
#include "tiercel/schedule/recipe_placer.h"

namespace tiercel {

/// One rank's part of a model that is only read: its weights are all the state, and are placed and
/// streamed as in training. All ranks make the same calls, and throw the same UserError.
class InferenceRun {
 public:
  /// Checks the options and opens the model, but reads no weights yet.
  InferenceRun(const InferenceOptions& options, const RowOptions& rows, const InferenceSite& site);
  /// The first rank on paper, which opens nothing and can only tell its `least_memory`.
  InferenceRun(const InferenceOptions& options, const RowOptions& rows, const InferenceSite& site,
               const JobOutline& outline);

  const Settings& settings() const { return settings_; }
  WeightSource& weights() const { return *weights_; }
  TrainingJob job(int64_t rows, int64_t row_length) const;
  /// Unlike in training it does not depend on the budget, so no result does.
  int64_t micro_batch_rows(int64_t row_length) const;

  struct Programs {
    Program pass;  ///< Chooses the homes of the state.
    std::optional<Program> interlude;
    int64_t passes = 1;                            ///< How often it is to run, for the observer.
    int64_t caller_bytes = 0;                      ///< What the caller will add to resident memory.
    std::string_view smaller_job = kSmallerBatch;  ///< For a refusal.
  };
  /// Plans the programs of `job` within the budgets, and loads the weights. Called once.
  void load(const TrainingJob& job, Programs programs);
  LeastMemory least_memory(const TrainingJob& job, Programs programs, const JobOutline& outline);

  void run_pass(const Executor::Poll& poll) { executor_->run(schedules_.step.first(), poll); }
  void run_interlude(const Executor::Poll& poll) { executor_->run(schedules_.interludes[0], poll); }
  /// Reports progress to the observer. `phase` must outlive the result.
  Executor::Poll poll(std::string_view phase);

 private:
  Hardware hardware() const { return {*cpu_, device_, *store_, job_}; }
  void open_files(const RowOptions& rows);
  void describe_model(const RowOptions& rows, int ranks);
  void shard_state();
  RunPrograms all_programs(const TrainingJob& job, Programs& programs);

  const InferenceOptions& options_;
  Communicator& job_;
  Observer& observer_;
  WarningQueue warnings_{observer_};
  OpenedDevice opened_;
  Device* device_;
  int threads_;
  Settings settings_;
  std::unique_ptr<WeightSource> weights_;
  std::unique_ptr<Backend> cpu_;
  std::unique_ptr<ChunkStore> store_;
  std::optional<Decoder> decoder_;
  std::vector<Parameter> parameters_;  ///< The decoder's, with even an adapter's frozen.
  std::optional<ShardedState> state_;
  ShardPort read_shard_;
  MomentPort no_moments_;
  RunSchedules schedules_;
  std::optional<Executor> executor_;
};

}  // namespace tiercel
