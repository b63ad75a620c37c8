#pragma once

#include <functional>
#include <optional>

#include "tiercel/checkpoint/finder.h"
#include "tiercel/device/device.h"
#include "tiercel/job/same_job.h"
#include "tiercel/job/train_options.h"
#include "tiercel/output/output_claim.h"

namespace tiercel {

/// Throws a UserError for options of checkpoints that cannot work, and for an `out` that is in use
/// or holds what the run would destroy unasked. It is quick, and writes nothing.
void check_run_folder(const TrainOptions& options, int ranks);

/// Where a run starts: at the beginning, at a checkpoint, or at its end. It holds the claim on
/// `out`. All ranks make the same calls, and all throw the same UserError.
class Resumption {
 public:
  /// `device` is null for the CPU.
  Resumption(const TrainOptions& options, const Device* device, Communicator& job,
             Observer& observer);

  /// Calls `run` with the checkpoint's grid, micro-batch, group and threads wherever the user chose
  /// none. If those are refused before `settle`, it calls `run` again without them.
  void attempt(const std::function<void(const TrainOptions&)>& run);

  /// Holds the run against the one that it continues, and names whatever has changed.
  void compare(const std::vector<Fact>& facts, int64_t steps);
  /// After `compare`: whether this very run has left its model already. The observer knows then.
  bool finished() const { return record_.has_value(); }

  /// Before the first matmul.
  void lend_matmul_choices(Backend& backend) const;
  /// Says that the run has a plan, and tells the user whether that will give the same bits.
  void settle(const RunPlan& plan);

  const std::optional<Checkpoint>& checkpoint() const { return checkpoint_; }
  /// The step of that checkpoint if it lies in `out`, and else 0.
  int64_t own_step() const { return is_own_ ? checkpoint_.value().manifest.progress.step : 0; }
  OutputClaim& claim() { return claim_; }
  /// What all the manifests of this run share: its facts, its length and its device.
  const Manifest& identity() const { return identity_; }

 private:
  void find_newest();
  void open_chosen();
  TrainOptions pinned_options() const;
  void note(const std::string& message) const;

  TrainOptions options_;
  Communicator& job_;
  Observer& observer_;
  OutputClaim claim_;
  Manifest identity_;
  std::optional<Checkpoint> checkpoint_;
  bool is_own_ = false;
  std::optional<Manifest> record_;
  bool is_being_planned_ = false;
};

}  // namespace tiercel
