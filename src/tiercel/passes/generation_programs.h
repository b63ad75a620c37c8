#pragma once

#include <functional>
#include <span>
#include <vector>

#include "tiercel/model/parts/sequence_cache.h"
#include "tiercel/passes/step_program.h"

// Both programs are for a single rank. A row of the job is a sequence, and the chunks of the cache
// follow those of the job's state. The ports and the cache must outlive the programs.

namespace tiercel {

/// What generation exchanges with its caller, by sequence.
struct GenerationPorts {
  /// The tokens that a program takes in and all before them; 0 for a sequence that is not in use.
  std::vector<int64_t> lengths;
  /// For reading prompts.
  RowPort fill_prompt;
  /// For decoding: the last token of each sequence, and who gets the logits of the token after it.
  std::vector<int32_t> last_tokens;
  std::function<void(int64_t sequence, std::span<const float> logits)> take_logits;
};

/// Fills the cache from rows of prompts. It computes no logits.
Program make_prompt_program(const TrainingJob& job, int64_t micro_batch_rows,
                            const SequenceCache& cache, const GenerationPorts& ports);

/// Passes one more token of each sequence through the model, whatever the job's row length. Of the
/// experts that are not in memory, it fetches only those that the tokens choose.
Program make_decoding_program(const TrainingJob& job, const SequenceCache& cache,
                              GenerationPorts& ports);

}  // namespace tiercel
