#pragma once

#include <vector>

#include "tiercel/audit/records.h"
#include "tiercel/engine/inference_site.h"
#include "tiercel/job/inference_options.h"
#include "tiercel/plan/budget/least_memory.h"

namespace tiercel {

/// How many are decoded together by default. Each token of them all is one pass over the weights.
inline constexpr int64_t kSequencesPerPass = 32;

/// How near greedy decoding comes to one record's suffix.
struct Continuation {
  const RecordSet* set = nullptr;
  int64_t place = 0;  ///< In the set's records.
  /// The longest common subsequence of tokens, over the length that both have.
  double rouge_l = 0;
};

/// Decodes the suffixes of up to `count` judged records of each set, drawn by `options.seed`.
std::vector<Continuation> continue_samples(const InferenceOptions& options,
                                           const InferenceSite& site,
                                           std::span<const RecordSet* const> sets, int64_t count);

/// What that will need for `count` records in all.
LeastMemory least_for_samples(const InferenceOptions& options, int64_t row_length,
                              int64_t suffix_tokens, int64_t count);

}  // namespace tiercel
