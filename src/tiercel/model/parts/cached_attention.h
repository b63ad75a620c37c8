#pragma once

#include "tiercel/model/parts/attention_scores.h"

// A token's keys and then its values are in row `position % rows` of its sequence's memory. So a
// block with a sliding window keeps just that many, in a ring.

namespace tiercel {

/// How queries attend to a sequence's memory.
struct CachedHeads {
  int64_t head_dim = 0;  ///< Of queries and keys.
  /// Columns of the memory, which the key heads share out equally. The two may overlap.
  Range keys;
  Range values;
  float scale = 1;
  float cap = 0;
  Value sinks;  ///< Optional, as in Sinks. They do not go with a cap.
};

/// Starts each sequence afresh with its row of the micro-batch.
void start_cached_attention(const Pass& pass, const MicroBatch& batch, size_t slot,
                            const Qkv& tokens);

/// Adds one token to each sequence, and returns its attention over all that the block sees. Without
/// keys and values, an earlier block has added the token.
Value extend_cached_attention(const Pass& pass, const MicroBatch& batch, size_t slot,
                              const Qkv& tokens, const CachedHeads& settings);

}  // namespace tiercel
