#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "tiercel/checkpoint/checkpoint_source.h"
#include "tiercel/engine/run/row_scorer.h"
#include "tiercel/engine/run/step_counter.h"
#include "tiercel/job/progress.h"
#include "tiercel/job/settings.h"
#include "tiercel/model/weights/weights.h"
#include "tiercel/plan/search/planner.h"
#include "tiercel/schedule/executor/executor.h"
#include "tiercel/schedule/executor/trace.h"

namespace tiercel {

/// Where a resumed run has got to, and the state of what it trains.
struct SavedState {
  TrainingProgress progress;
  ShardPort read_master;
  MomentPort read_moments;
};

/// One rank's training loop, which knows nothing of files, budgets or users. Its calls come in the
/// order below, on all ranks.
class RankTrainer final : public CheckpointSource {
 public:
  /// Each step of `held_out` is one row to evaluate on.
  RankTrainer(const Settings& settings, const Hardware& hardware, const Pins& pins,
              const Batches* held_out = nullptr);

  const Decoder& decoder() const { return decoder_; }
  const std::vector<Parameter>& parameters() const override { return decoder_.parameters(); }
  const ShardedState& state() const override { return state_; }
  const Planner& planner() const { return planner_; }
  const TrainingProgress& progress() const override { return progress_; }
  const Plan& plan() const { return plan_; }
  /// Of the schedule that ran last.
  const Timeline& timeline() const { return executor_->timeline(); }
  StepCutter& cutter() { return cutter_; }
  /// What the back ends have to reserve.
  Workload workload() const;

  /// Takes the memory for a plan of this trainer's planner. `trace` may be null.
  void adopt(Plan plan, Trace* trace);
  /// With `saved`, only frozen parameters come from `weights`.
  void load(WeightSource& weights, const Executor::Poll& poll, const SavedState* saved = nullptr);
  void stream_state_to(StateSink& sink) override { sink_ = &sink; }
  /// Steps count from 0. One that is not finite is skipped, and a streak of them is a RunError.
  /// Gives nothing if any rank has cut it short. Only `save` is of use after that.
  std::optional<StepMetrics> step(const Batches& batches, int64_t index,
                                  const Executor::Poll& poll);
  bool can_evaluate() const { return scorer_ != nullptr; }
  /// Between any two steps. It applies the pending update, and changes no later step's bits. It is
  /// given up if it is cut short, or if `is_unwanted`, which is asked before each pass, holds on
  /// any rank.
  std::optional<Evaluation> evaluate(const Executor::Poll& poll,
                                     const std::function<bool()>& is_unwanted);
  void save(ShardPort write, const Executor::Poll& poll) override;

 private:
  void run(const Schedule& schedule, int64_t step, const Executor::Poll& poll,
           StateSink* sink = nullptr, StepCutter* cutter = nullptr);
  void apply_pending_update(const Schedule& update, const Executor::Poll& poll);
  /// Counts the experts' loads in all groups of the step at hand.
  void take_census(int64_t step, const Executor::Poll& poll);
  void run_groups(int64_t step, const Executor::Poll& poll);
  /// Of the step at hand, on any rank. Only a run's last step has empty rows, at its end.
  int64_t groups_with_rows();
  bool is_cut_on_any_rank() const;
  /// Makes the step's update the pending one, or skips it.
  void conclude(StepMetrics& metrics, int64_t steps);
  /// The ports with the programs that evaluation needs, if there is a scorer.
  RunPorts make_ports();

  const Settings& settings_;
  Hardware hardware_;
  Decoder decoder_;
  ShardedState state_;
  StepCutter cutter_;
  std::unique_ptr<RowScorer> scorer_;
  RunPorts ports_;
  Planner planner_;
  Plan plan_;
  TrainingProgress progress_;
  StateSink* sink_ = nullptr;
  Trace* trace_ = nullptr;
  std::optional<Executor> executor_;
  std::optional<StepCounter> counter_;
};

}  // namespace tiercel
