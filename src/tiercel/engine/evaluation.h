#pragma once

#include "tiercel/data/batches.h"
#include "tiercel/engine/inference_site.h"
#include "tiercel/job/train_options.h"
#include "tiercel/passes/row_scores.h"
#include "tiercel/plan/budget/least_memory.h"

namespace tiercel {

/// The loss of `options.model` on `options.tokens`, on any grid and within any budget that holds a
/// pass. Every rank calls it, and gets the same. Errors are as for `train`.
Evaluation evaluate(const TrainOptions& options, const InferenceSite& site);

/// The same on rows of the caller's, with each token's score given to `sink`. A step of `rows` is
/// one row of `options.seq_len` tokens, and `options.tokens` plays no part.
Evaluation score_rows(const TrainOptions& options, const InferenceSite& site, const Batches& rows,
                      const ScoreSink& sink);

/// What either will need. It opens no weights.
LeastMemory least_for_evaluation(const TrainOptions& options, const JobOutline& outline);

}  // namespace tiercel
