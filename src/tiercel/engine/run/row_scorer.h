#pragma once

#include <functional>
#include <optional>

#include "tiercel/job/observer.h"
#include "tiercel/passes/score_program.h"
#include "tiercel/schedule/executor/executor.h"

namespace tiercel {

/// Feeds any number of rows through a score program, a batch in each pass.
class RowScorer {
 public:
  /// Runs the program's schedule once, or on all ranks returns false to give the evaluation up.
  using RunPass = std::function<bool(const Executor::Poll&)>;

  /// Each step of `rows` is one row. The passes are of one size, up to `most_pass_rows`.
  RowScorer(const Batches& rows, int64_t most_pass_rows, const Grid& grid);
  RowScorer(const RowScorer&) = delete;
  RowScorer& operator=(const RowScorer&) = delete;

  int64_t passes() const { return ceil_div(rows_.steps(), pass_rows_); }
  int64_t pass_rows() const { return pass_rows_; }
  /// Up to `most_rows`. It leaves the last pass as few empty rows as it can.
  int64_t even_pass_rows(int64_t most_rows) const;
  /// For a program that was written for `even_pass_rows(most_rows)`.
  void limit_passes_to(int64_t most_rows) { pass_rows_ = even_pass_rows(most_rows); }
  /// It must not outlive this.
  Program program(TrainingJob job, int64_t micro_batch_rows) const;

  /// Scores every row, and returns the mean loss. All ranks call it, and get the same. `poll` is
  /// given the part that is done of all passes, and `sink` may be empty.
  std::optional<Evaluation> evaluate(Communicator& job, const RunPass& run_pass,
                                     const Executor::Poll& poll, const ScoreSink& sink = {});

 private:
  const Batches& rows_;
  Grid grid_;
  int64_t pass_rows_;
  ScorePorts ports_;
};

/// The options by which `open_batches` gives each row of one side of the data once, as a step.
BatchOptions single_rows(const BatchOptions& options, Side side);

}  // namespace tiercel
