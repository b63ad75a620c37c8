#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "tiercel/engine/inference_site.h"
#include "tiercel/engine/sampling.h"
#include "tiercel/job/inference_options.h"
#include "tiercel/plan/budget/least_memory.h"

namespace tiercel {

using TokenIds = std::vector<int32_t>;

struct GenerationOptions {
  int64_t max_tokens = 256;  ///< For each prompt. The model's limit of positions may allow fewer.
  Sampling sampling;         ///< Its draws depend on the seed, the prompt's index and the position.
  TokenIds stop_ids;         ///< Each ends a continuation, and is its last token.
  /// If set, is given each token as soon as it is chosen, and says whether that prompt goes on.
  std::function<bool(int64_t prompt, int32_t token)> on_token;
  /// What would need less memory, for a refusal.
  std::string smaller_job = "A shorter prompt or a smaller --max-tokens";
};

/// Throws the UserError that `generate` would for these, without opening the model's weights.
void check_generation(const InferenceOptions& options, const GenerationOptions& generation,
                      std::span<const TokenIds> prompts);

/// The continuation of each prompt by `options.model`, on a single rank. Up to `options.batch_size`
/// sequences share each pass over the weights. The prompts are read once, into a cache of keys and
/// values that is placed within the budgets like the weights.
std::vector<TokenIds> generate(const InferenceOptions& options, const InferenceSite& site,
                               const GenerationOptions& generation,
                               std::span<const TokenIds> prompts);

/// What `generate` will need for `count` prompts of up to `longest` tokens. It opens no weights.
LeastMemory least_for_generation(const InferenceOptions& options,
                                 const GenerationOptions& generation, int64_t count,
                                 int64_t longest);

}  // namespace tiercel
