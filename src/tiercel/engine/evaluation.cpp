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

int64_t most_pass_rows(const InferenceRun& run) {
  const BatchOptions& batches = run.settings().batches;
  const Grid grid{run.settings().grid};
  const int64_t micro_batches = kMostMicroBatches * grid.size(Axis::z) * grid.size(Axis::d);
  return std::min(batches.batch_rows, micro_batches * run.micro_batch_rows(batches.row_length));
}

Evaluation score(InferenceRun& run, const TrainOptions& options, const InferenceSite& site,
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

Evaluation evaluate(const TrainOptions& options, const InferenceSite& site) {
  InferenceRun run(options, site);
  std::unique_ptr<Batches> rows;
  refuse_together(site.job, [&] {
    const Warn warn = [&](const std::string& message) {
      if (site.job.rank() == 0) site.observer.warning(message);
    };
    const Side side = run.settings().batches.holdout > 0 ? Side::held_out : Side::training;
    rows = open_batches(options.tokens, single_rows(run.settings().batches, side), warn);
  });
  return score(run, options, site, *rows, {});
}

Evaluation score_rows(const TrainOptions& options, const InferenceSite& site, const Batches& rows,
                      const ScoreSink& sink) {
  InferenceRun run(options, site);
  return score(run, options, site, rows, sink);
}

LeastMemory least_for_evaluation(const TrainOptions& given, const JobOutline& outline) {
  const TrainOptions options = with_outlined_rows(given, outline);
  const auto alone = make_single_process();
  Observer silent;
  InferenceRun run(options, {*alone, silent}, outline);
  const TrainingJob job = run.job(most_pass_rows(run), run.settings().batches.row_length);
  const ScorePorts ports;
  return run.least_memory(
      job, {.pass = make_score_program(job, run.micro_batch_rows(job.row_length), ports)}, outline);
}

}  // namespace tiercel
