#pragma once

#include "tiercel/checkpoint/resumption.h"
#include "tiercel/checkpoint/run_logs.h"
#include "tiercel/checkpoint/save_attempts.h"
#include "tiercel/model/weights/weights.h"
#include "tiercel/passes/shard_transfer.h"

namespace tiercel {

/// The model that a run starts from, and where its result goes.
struct RunModel {
  const ModelConfig& config;
  DType input_dtype = DType::f32;
  ModelWriter* writer = nullptr;  ///< On the first rank alone.
};

/// All that a training loop does so as not to lose its run. Its calls come in the order below, on
/// all ranks.
///
/// A step's update rides the next step, and so does its checkpoint: each chunk is written as soon
/// as it is updated, and the checkpoint counts when that next step has ended. One that fails is
/// tried again between steps, while the run pauses.
class Checkpointer {
 public:
  /// Throws a UserError on all ranks if the disk is too small. `backend` is the one that trains.
  Checkpointer(const TrainOptions& options, Resumption& resumption, const RunModel& model,
               CheckpointSource& source, Backend& backend, const RunPlan& plan, Communicator& job,
               Observer& observer);

  bool are_wanted() const { return pacing_.saves(); }

  /// Takes `out` over, once the state is loaded.
  void start(std::string plan_json);

  void before_step();
  /// Before the step's line is logged.
  void after_step(const StepMetrics& metrics);
  void log(const StepMetrics& metrics);
  /// If the checkpoint that was due has failed, it waits until one can be saved. Returns whether
  /// that took time.
  bool save_if_failed(const Executor::Poll& poll);
  /// Returns false if the run is to stop here.
  bool goes_on();

  /// Applies the last update. Then it leaves the model, or if the run was stopped a checkpoint. If
  /// it cannot, it saves what it can and throws a RunError that says how to go on.
  void finish(ShardCollector& collector, const Executor::Poll& poll);

  /// Between steps, in place of `finish`, when an error ends the run: saves a checkpoint if it can,
  /// even in a run that has none. Returns what was saved and how to go on.
  std::string rescue(const Executor::Poll& poll);
  /// How to go on from what is saved, in a sentence. One rank may ask alone.
  std::string way_on() const { return attempts_.way_on(); }

 private:
  SaveParts parts() { return {options_, source_, site_, pacing_, saver_, job_, observer_}; }
  void check_room(const RunPlan& plan);
  void pause(const Executor::Poll& poll);

  const TrainOptions& options_;
  Resumption& resumption_;
  CheckpointSource& source_;
  ModelWriter* writer_;
  int64_t steps_;
  Communicator& job_;
  Observer& observer_;

  OutputSite site_;
  SavePacing pacing_;
  CheckpointSaver saver_;
  Companions companions_;
  SaveAttempts attempts_;
  std::optional<RunLogs> logs_;  ///< On the first rank.
  bool is_due_ = false;
  std::string failure_;  ///< Of the checkpoint that was due.
  RunEnd end_;
};

}  // namespace tiercel
