#pragma once

#include <vector>

#include "tiercel/audit/records.h"
#include "tiercel/engine/inference_site.h"
#include "tiercel/job/inference_options.h"

namespace tiercel {

/// What one model makes of one record.
struct RecordScore {
  double loss_sum = 0;
  int64_t targets = 0;
  /// Of the log-probabilities of the least likely fifth of the targets, in each row.
  double lowest_sum = 0;
  int64_t lowest_count = 0;
  Range span;  ///< The longest run of tokens that were each the likeliest; the first, of equals.
  bool extracted = false;

  double loss() const { return loss_sum / static_cast<double>(targets); }
  double min_k() const { return lowest_sum / static_cast<double>(lowest_count); }
};

/// `scores` has a fresh entry for each of the set's records.
struct SetToScore {
  const RecordSet& set;
  std::span<RecordScore> scores;
};

/// Loads the model once, and passes every row of the sets through it. Greedy decoding gives a
/// suffix exactly if each of its tokens is the likeliest after the true ones, so that one pass
/// decides extraction. Returns the seconds that the passes took.
double score_records(const InferenceOptions& options, const InferenceSite& site,
                     std::span<const SetToScore> sets);

}  // namespace tiercel
