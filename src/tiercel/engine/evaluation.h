#pragma once

#include "tiercel/data/batches.h"
#include "tiercel/engine/inference_site.h"
#include "tiercel/job/inference_options.h"
#include "tiercel/passes/row_scores.h"
#include "tiercel/plan/budget/least_memory.h"

namespace tiercel {

/// The loss of the model on `data`, or with a `holdout` on just that share, on any grid and within
/// any budget that holds a pass. Every rank calls it, and gets the same. Errors are as for `train`.
Evaluation evaluate(const InferenceOptions& options, const InferenceSite& site,
                    const RowOptions& data);

/// Throws the UserError that `evaluate` would for these, without opening the model's weights. There
/// need be no token file yet.
void check_evaluation(const InferenceOptions& options, const RowOptions& data, int ranks);

/// Evaluates on rows of the caller's, with each token's score given to `sink`. A step of `rows` is
/// one row of `seq_len` tokens.
Evaluation score_rows(const InferenceOptions& options, const InferenceSite& site, int64_t seq_len,
                      const Batches& rows, const ScoreSink& sink);

/// What either will need. It opens no weights.
LeastMemory least_for_evaluation(const InferenceOptions& options, RowOptions data,
                                 const JobOutline& outline);

}  // namespace tiercel
