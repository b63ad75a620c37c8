#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tiercel/comm/grid.h"

namespace tiercel {

/// Where one kind of state lives, summed over the ranks.
struct StatePlacement {
  std::string name;  ///< "weights", "gradients", "optimizer" or "activations".
  int64_t device_bytes = 0;
  int64_t memory_bytes = 0;
  int64_t storage_bytes = 0;
};

/// An estimate, over the whole run and all ranks.
struct S3Traffic {
  double write_bytes = 0;
  double write_requests = 0;
  double read_bytes = 0;
  double read_requests = 0;
};

struct PlannedPath {
  std::string name;
  double read_bytes_per_second = 0;
  double write_bytes_per_second = 0;
  double share = 0;
  S3Traffic s3;  ///< Zero for a folder.
};

/// What a run will do, known before the weights are loaded.
struct RunPlan {
  std::string family;
  int64_t parameters = 0;
  int64_t active_parameters = 0;   ///< Without the experts that a token does not choose.
  int64_t adapter_parameters = 0;  ///< If there are any, they alone are trained.
  int64_t steps = 0;
  int64_t seq_len = 0;
  int64_t batch_size = 0;
  int64_t micro_batch = 0;
  int64_t group = 0;   ///< Its micro-batches, on the rank that has the most.
  int64_t groups = 1;  ///< In a step.
  std::string device;  ///< A GPU's name, or "CPU" and why.
  int threads = 0;
  GridShape grid{1, 1, 1, 1};
  std::string experts;  ///< As --experts names their layout. Empty if there are none, or Z is 1.
  int64_t layers = 0;
  int64_t recomputed_layers = 0;
  int64_t memory_budget_bytes = 0;  ///< Of the first host, like the next.
  int64_t peak_memory_bytes = 0;
  int64_t device_arena_bytes = 0;  ///< Of the first rank; 0 without a device.
  std::vector<StatePlacement> placement;
  std::vector<PlannedPath> paths;  ///< Empty if everything stays in memory.
  int64_t run_write_bytes = 0;     ///< To the paths, over the whole run and all ranks.
  double step_seconds = 0;
  uint64_t seed = 0;
  double holdout = 0;
  std::string attention;  ///< Which kernel runs it on a GPU, and why. Empty on the CPU.
  double epochs = 0;      ///< 0 if the run was given its steps.
  double lr = 0;
  int64_t warmup = 0;
  std::optional<double> router_loss;         ///< Its weight, if the model has experts.
  std::vector<std::string> defaults;         ///< The options, such as "seq_len", that were chosen.
  std::vector<std::string> default_reasons;  ///< What was chosen for what, in words.
};

struct PathTraffic {
  std::string name;
  int64_t bytes_read = 0;
  int64_t bytes_written = 0;
};

/// How well a model predicts some data.
struct Evaluation {
  double loss = 0;     ///< The mean over the targets.
  int64_t tokens = 0;  ///< Without padding.
  int64_t target_tokens = 0;
  double seconds = 0;
};

/// How the tokens of a step were spread over the experts.
struct RouterMetrics {
  double loss = 0;  ///< The load-balancing loss, before its weight.
  /// The tokens of a layer's busiest expert over those of its average one: the mean over layers.
  double busiest = 0;
  double unused = 0;  ///< The share of all layers' experts that got no token.
};

/// One line of metrics.jsonl. Traffic is that of all ranks.
struct StepMetrics {
  int64_t step = 0;      ///< From 1.
  double loss = 0;       ///< With the routers' loss at its weight.
  double grad_norm = 0;  ///< Before clipping.
  double lr = 0;
  int64_t tokens = 0;
  double seconds = 0;
  double predicted_seconds = 0;
  int64_t bytes_read = 0;
  int64_t bytes_written = 0;
  std::vector<PathTraffic> paths;
  std::array<int64_t, 4> bytes_sent{};  ///< By axis.
  bool skipped = false;  ///< The loss or the gradient was not finite, so no update follows.
  std::optional<Evaluation> evaluation;  ///< On the held-out data, after this step's update.
  std::optional<Evaluation> initial_evaluation;  ///< With the first step: before any update.
  std::optional<RouterMetrics> routers;          ///< If the model has experts.
};

/// How a run ended without an error.
struct RunEnd {
  int64_t step = 0;
  double loss = 0;       ///< Of the last step that was not skipped.
  int stop_request = 0;  ///< The largest answer of any rank's observer.
  bool out_of_time = false;
  bool had_finished = false;  ///< It was resumed with nothing left to do.

  /// Whether it left a checkpoint of `step`, and no model.
  bool is_paused() const { return stop_request > 0 || out_of_time; }
};

/// Follows a run. Every call comes on the thread that called `train`, on every rank. An
/// exception thrown from one stops the run, and comes out of `train`. After `started`, a run that
/// has checkpoints first saves one, unless a second exception follows.
class Observer {
 public:
  virtual ~Observer() = default;

  /// A warning that holds for all ranks is given to the first alone.
  virtual void warning(const std::string& /*message*/) {}
  virtual void planned(const RunPlan& /*plan*/) {}
  /// Called about ten times a second, with "planning", "checking", "loading", "training" or
  /// "saving", and the part done, from 0 to 1, of that stage or of the current step.
  virtual void progress(std::string_view /*phase*/, double /*fraction*/) {}
  virtual void stepped(const StepMetrics& /*metrics*/) {}
  /// Follows `progress` with "evaluating". In training it is of the model after the last `stepped`.
  virtual void evaluated(const Evaluation& /*evaluation*/) {}

  /// The state is loaded, and training goes on after `step`, which is 0 unless it was resumed.
  virtual void started(int64_t /*step*/) {}
  /// News of checkpoints, in words. It is given to the first rank alone.
  virtual void note(const std::string& /*message*/) {}
  /// Asked after each step and each `progress`, if the run has checkpoints. A positive answer on
  /// any rank, such as the number of a signal, makes all ranks write one and return. A step that
  /// still runs two seconds later is given up.
  virtual int stop_request() { return 0; }
  /// A checkpoint is whole and synced.
  virtual void saved(int64_t /*step*/, const std::string& /*folder*/) {}
  virtual void ended(const RunEnd& /*end*/) {}
};

}  // namespace tiercel
