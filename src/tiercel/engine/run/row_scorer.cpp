#include "tiercel/engine/run/row_scorer.h"

#include <algorithm>
#include <cmath>

#include "tiercel/comm/agreement.h"
#include "tiercel/core/stopwatch.h"

namespace tiercel {

RowScorer::RowScorer(const Batches& rows, int64_t most_pass_rows, const Grid& grid)
    : rows_(rows), grid_(grid), pass_rows_(even_pass_rows(most_pass_rows)) {}

int64_t RowScorer::even_pass_rows(int64_t most_rows) const {
  return ceil_div(rows_.steps(), ceil_div(rows_.steps(), most_rows));
}

Program RowScorer::program(TrainingJob job, int64_t micro_batch_rows) const {
  // The planner sizes a program up on jobs with fewer rows than the real one.
  job.batch_rows = std::min(job.batch_rows, pass_rows_);
  return make_score_program(job, micro_batch_rows, ports_);
}

std::optional<Evaluation> RowScorer::evaluate(Communicator& job, const RunPass& run_pass,
                                              const Executor::Poll& poll, const ScoreSink& sink) {
  const Stopwatch watch;
  int64_t pass = 0;
  double loss_sum = 0;
  TokenCounts counts;
  ports_.fill_row = [&](int64_t place, const RowBuffers& buffers) {
    const int64_t row = pass * pass_rows_ + place;
    if (row < rows_.steps()) rows_.fill(row, {0, 1}, buffers);
  };
  ports_.take_scores = [&](const RowScores& given) {
    if (grid_.rank % grid_.stride(Axis::z) != 0) return;
    const RowScores scores = given.shifted(pass * pass_rows_);
    for (int64_t token = 0; token < scores.tokens(); ++token) {
      if (!scores.has_target(token)) continue;
      loss_sum -= scores.log_probability(token);
      ++counts.targets;
    }
    counts.tokens += rows_.count(scores.row()).tokens;
    if (sink) sink(scores);
  };
  const Executor::Poll in_pass = [&](double fraction) {
    poll((static_cast<double>(pass) + fraction) / static_cast<double>(passes()));
  };
  while (pass < passes() && run_pass(in_pass)) ++pass;
  ports_ = {};
  if (pass < passes()) return std::nullopt;
  const std::vector<double> totals = sum_over_ranks(
      job, {loss_sum, static_cast<double>(counts.tokens), static_cast<double>(counts.targets)});
  return Evaluation{.loss = totals[0] / totals[2],
                    .tokens = std::llround(totals[1]),
                    .target_tokens = std::llround(totals[2]),
                    .seconds = watch.seconds()};
}

BatchOptions single_rows(const BatchOptions& options, Side side) {
  BatchOptions rows = one_pass(options, side);
  rows.batch_rows = 1;
  // Best-fit packing cuts a long text at multiples of the row length, whatever comes before it.
  rows.shuffle = true;
  return rows;
}

}  // namespace tiercel
