#pragma once

#include "tiercel/backend/backend.h"
#include "tiercel/checkpoint/checkpoint_source.h"
#include "tiercel/checkpoint/pacing.h"
#include "tiercel/checkpoint/saver.h"
#include "tiercel/checkpoint/storage_wait.h"
#include "tiercel/job/train_options.h"
#include "tiercel/output/output_site.h"

namespace tiercel {

/// What every save of a run works with.
struct SaveParts {
  const TrainOptions& options;
  CheckpointSource& source;
  OutputSite& site;
  SavePacing& pacing;
  CheckpointSaver& saver;
  Communicator& job;
  Observer& observer;
};

/// Gets the trained state into a checkpoint: once, or again and again while `out` fails. All
/// ranks make the same calls. An attempt returns why it failed, or nothing, and the same on all.
class SaveAttempts {
 public:
  /// `common` is what all manifests of the run share. `companions` must outlive this.
  SaveAttempts(const SaveParts& parts, Backend& backend, Manifest common,
               const Companions& companions);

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
  CheckpointSource& source_;
  OutputSite& site_;
  SavePacing& pacing_;
  CheckpointSaver& saver_;
  Communicator& job_;
  Observer& observer_;
  Backend& backend_;
  const Companions& companions_;

  Manifest common_;
  /// Since the warning that checkpoints fail for good. No more of them are waited for then.
  std::optional<Stopwatch> given_up_;
};

}  // namespace tiercel
