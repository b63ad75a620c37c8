#pragma once

#include "tiercel/checkpoint/output_site.h"
#include "tiercel/checkpoint/pacing.h"
#include "tiercel/checkpoint/resumption.h"
#include "tiercel/checkpoint/saver.h"
#include "tiercel/checkpoint/storage_wait.h"
#include "tiercel/engine/rank_trainer.h"
#include "tiercel/engine/run_files.h"

namespace tiercel {

/// Gets the trainer's state into a checkpoint: once, or again and again while `out` fails. All
/// ranks make the same calls. An attempt returns why it failed, or nothing, and the same on all.
class SaveAttempts {
 public:
  SaveAttempts(const TrainOptions& options, Resumption& resumption, const RunFiles& files,
               RankTrainer& trainer, Backend& backend, const RunPlan& plan, Communicator& job,
               Observer& observer);

  OutputSite& site() { return site_; }
  SavePacing& pacing() { return pacing_; }
  CheckpointSaver& saver() { return saver_; }
  Companions& companions() { return companions_; }
  Manifest manifest() const;
  void change_save_dtype(DType dtype) { common_.save_dtype = dtype; }

  /// These two enclose a schedule that the checkpoint rides.
  std::string begin();
  std::string commit();

  /// Between steps, of the step that has ended last.
  std::string try_checkpoint(const Executor::Poll& poll);
  /// For a run that goes on: it pauses after `failure`, and warns if that does not help.
  void wait_for_checkpoint(std::string failure, const Executor::Poll& poll);
  /// For a run that ends.
  std::string insist_on_checkpoint(const Executor::Poll& poll);
  /// What would be rash while the storage may yet come back by itself.
  std::string try_last_resorts(const std::string& failure, const SaveAttempt& attempt);
  /// For a save after which the state is gone. It gets the whole time, whatever came before.
  StorageWait last_wait() const;
  bool has_given_up() const { return given_up_.has_value(); }

  /// What became of the last step, whose checkpoint ended with `failure`, and how to go on.
  std::string describe_rescue(const std::string& failure) const;
  /// How to go on from what is saved, in a sentence. One rank may ask alone.
  std::string way_on() const;
  void warn(const std::string& message) const;

 private:
  std::string restore_out();

  const TrainOptions& options_;
  RankTrainer& trainer_;
  Backend& backend_;
  Communicator& job_;
  Observer& observer_;

  Manifest common_;
  Companions companions_;
  OutputSite site_;
  SavePacing pacing_;
  CheckpointSaver saver_;
  /// Since the warning that checkpoints fail for good. No more of them are waited for then.
  std::optional<Stopwatch> given_up_;
};

}  // namespace tiercel
