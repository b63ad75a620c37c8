#pragma once

#include "tiercel/checkpoint/run_logs.h"
#include "tiercel/checkpoint/save_attempts.h"
#include "tiercel/passes/shard_transfer.h"

namespace tiercel {

/// Leaves a finished run's model in `out`, with its logs and its last checkpoint.
class FinalSave {
 public:
  /// Only the first rank has a `writer` and `logs`.
  FinalSave(const SaveParts& parts, SaveAttempts& attempts, ShardCollector& collector,
            ModelWriter* writer, RunLogs* logs, const Executor::Poll& poll);

  /// On all ranks. If the model cannot be saved, it saves what it can and throws a RunError that
  /// says how to go on.
  void run();

 private:
  void save_model();
  std::string try_model();
  std::string write_weights();
  void publish_model();
  void complete_output();

  const TrainOptions& options_;
  CheckpointSource& source_;
  OutputSite& site_;
  SavePacing& pacing_;
  CheckpointSaver& saver_;
  Communicator& job_;
  Observer& observer_;
  SaveAttempts& attempts_;
  ShardCollector& collector_;
  ModelWriter* writer_;
  RunLogs* logs_;
  const Executor::Poll& poll_;

  int64_t step_ = source_.progress().step;
  /// So that a run which was worth saving can be made longer.
  bool saves_end_ = pacing_.saves() && (pacing_.is_chosen() || saver_.saved_step() > 0);
  bool has_written_weights_ = false;
};

}  // namespace tiercel
