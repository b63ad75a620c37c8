#include "tiercel/engine/evaluation.h"

#include <algorithm>
#include <cmath>

#include "tiercel/comm/agreement.h"
#include "tiercel/engine/inference_run.h"
#include "tiercel/engine/run/row_scorer.h"
#include "tiercel/job/same_job.h"

namespace tiercel {
namespace {

/// More in a pass would only lengthen its schedule: these hide the weights' reads amply.
constexpr int64_t kMostMicroBatches = 32;

Side evaluated_side(const BatchOptions& rows) {
  return rows.holdout > 0 ? Side::held_out : Side::training;
}

int64_t most_pass_rows(const InferenceRun& run) {
  const BatchOptions& batches = run.settings().batches;
  const Grid grid{run.settings().grid};
  const int64_t micro_batches = kMostMicroBatches * grid.size(Axis::z) * grid.size(Axis::d);
  return std::min(batches.batch_rows, micro_batches * run.micro_batch_rows(batches.row_length));
}

Evaluation score(InferenceRun& run, const InferenceOptions& options, const InferenceSite& site,
                 const Batches& rows, const ScoreSink& sink) {
  const Settings& settings = run.settings();
  if (site.job.ranks() > 1) {
    require_same_facts(site.job, facts_of(options, settings, run.weights(), rows));
  }
  const Grid grid{settings.grid, site.job.rank()};
  const int64_t micro_batch_rows = run.micro_batch_rows(settings.batches.row_length);
  RowScorer scorer(rows, most_pass_rows(run), grid);
  const TrainingJob job = run.job(scorer.pass_rows(), settings.batches.row_length);
  run.load(job, {.pass = scorer.program(job, micro_batch_rows), .passes = scorer.passes()});

  const auto run_pass = [&](const Executor::Poll& poll) {
    run.run_pass(poll);
    return true;
  };
  const Evaluation evaluation =
      scorer.evaluate(site.job, run_pass, run.poll("evaluating"), sink).value();
  if (!std::isfinite(evaluation.loss)) {
    throw RunError("the loss is {}. Check the model's weights.", evaluation.loss);
  }
  return evaluation;
}

}  // namespace

Evaluation evaluate(const InferenceOptions& options, const InferenceSite& site,
                    const RowOptions& data) {
  InferenceRun run(options, data, site);
  std::unique_ptr<Batches> rows;
  refuse_together(site.job, [&] {
    const Warn warn = [&](const std::string& message) {
      if (site.job.rank() == 0) site.observer.warning(message);
    };
    const BatchOptions& batches = run.settings().batches;
    rows = open_batches(data.tokens, single_rows(batches, evaluated_side(batches)), warn);
  });
  return score(run, options, site, *rows, {});
}

void check_evaluation(const InferenceOptions& options, const RowOptions& data, int ranks) {
  const BatchOptions rows = resolve_inference_settings(options, data, ranks).batches;
  if (!data.tokens.empty()) open_batches(data.tokens, one_pass(rows, evaluated_side(rows)), {});
}

Evaluation score_rows(const InferenceOptions& options, const InferenceSite& site, int64_t seq_len,
                      const Batches& rows, const ScoreSink& sink) {
  InferenceRun run(options, {.seq_len = seq_len}, site);
  return score(run, options, site, rows, sink);
}

LeastMemory least_for_evaluation(const InferenceOptions& options, RowOptions data,
                                 const JobOutline& outline) {
  data.seq_len = outlined_row_length(options.model, data, outline);
  const auto alone = make_single_process();
  Observer silent;
  InferenceRun run(options, data, {*alone, silent}, outline);
  const TrainingJob job = run.job(most_pass_rows(run), run.settings().batches.row_length);
  const ScorePorts ports;
  return run.least_memory(
      job, {.pass = make_score_program(job, run.micro_batch_rows(job.row_length), ports)}, outline);
}

}  // namespace tiercel
