#pragma once

#include <future>
#include <optional>

#include "tiercel/checkpoint/state_writer.h"
#include "tiercel/output/checkpoint_folder.h"
#include "tiercel/output/output_claim.h"

namespace tiercel {

/// What the first rank adds to each checkpoint.
struct Companions {
  std::function<Content()> metrics;
  /// The model's configuration and tokenizer, by their names in a Hugging Face folder.
  std::map<std::string, Content> model_files;
};

/// Makes one checkpoint at a time of the files that all ranks write. All make the same calls.
class CheckpointSaver {
 public:
  struct Options {
    std::filesystem::path out;
    int64_t keep = 1;
    int threads = 1;
    /// The step of the checkpoint in `out` that the run continues, or 0. Later ones are damaged or
    /// were passed over, and go when the first new one is whole.
    int64_t resumed_step = 0;
  };

  CheckpointSaver(const Options& options, const OutputClaim& claim, Communicator& job,
                  const std::vector<Parameter>& parameters, const ShardedState& state);
  ~CheckpointSaver();
  CheckpointSaver(const CheckpointSaver&) = delete;
  CheckpointSaver& operator=(const CheckpointSaver&) = delete;

  const CheckpointFolder& folder() const { return folder_; }
  /// The step of the run's newest checkpoint in `out`, or 0.
  int64_t saved_step() const { return saved_step_; }
  int64_t own_bytes() const { return stored_state_bytes(parameters_, state_); }

  /// Removes what killed runs left, and the checkpoints of a run that this one replaces.
  void clear();
  /// Writes a small file on all ranks at once, and says how long this rank's state would take.
  double estimate_seconds();

  /// On this rank alone, and only on a keeper: whether someone has removed the newest checkpoint.
  bool has_lost_newest() const;
  /// Lowers `saved_step` if so. `out` must be in its place.
  void notice_losses();
  /// Removes the checkpoints before the newest, and returns whether there were any.
  bool remove_older();

  /// Returns why there can be no checkpoint now. If nothing, a schedule has to feed `sink`.
  std::string begin(Manifest manifest, std::string matmul_choices);
  StateSink& sink() { return writer_.value(); }
  bool is_saving() const { return writer_.has_value(); }
  /// Of the checkpoint that was begun last.
  int64_t begun_step() const { return manifest_.progress.step; }
  /// Returns why the checkpoint could not be written, or nothing.
  std::string commit(const Companions& companions);
  void discard();
  /// Old checkpoints are removed in the background.
  void await_removals();
  /// How long the last checkpoint took this rank to write.
  double seconds() const { return seconds_; }

 private:
  void publish();
  void add_first_ranks_files(const Companions& companions);
  void remove_draft(int64_t step) const;
  void sweep();

  CheckpointFolder folder_;
  int64_t keep_;
  int threads_;
  int64_t saved_step_;
  const OutputClaim& claim_;
  Communicator& job_;
  const std::vector<Parameter>& parameters_;
  const ShardedState& state_;

  Manifest manifest_;
  std::optional<StateWriter> writer_;
  double seconds_ = 0;
  std::future<void> sweeping_;
};

}  // namespace tiercel
