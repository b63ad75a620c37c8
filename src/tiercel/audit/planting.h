#pragma once

#include "tiercel/audit/canaries.h"
#include "tiercel/job/train_options.h"

namespace tiercel {

struct Planting {
  int64_t count = 1;  ///< Of secrets, for each of `repeats`.
  std::vector<int64_t> repeats{1, 4, 16, 64};
  CanaryFormat format;          ///< Without a prefix, its tokens are drawn from the vocabulary.
  std::vector<int32_t> ending;  ///< Follows each secret.
  /// What makes the secrets secret. With 0, anyone who has the data and the seed can draw them.
  uint64_t key = 0;
  std::filesystem::path tokens;
  std::filesystem::path held_out_tokens;  ///< Needed with `holdout`.
};

/// Copies `options.tokens` to `planting.tokens`, with each canary as so many records spread among
/// the others. The secrets follow from the key, the seed and the data, so every rank and every
/// resumed run plants the same. No copy may be held out, so `options.holdout` is applied here:
/// train on the two new files without it.
Canaries plant_canaries(const TrainOptions& options, const Planting& planting,
                        const Progress& progress);

}  // namespace tiercel
