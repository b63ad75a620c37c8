#include "tiercel/audit/continuations.h"

#include <algorithm>
#include <utility>

#include "tiercel/data/permutation.h"
#include "tiercel/engine/generation.h"

namespace tiercel {
namespace {

int64_t common_subsequence_length(const TokenIds& first, const TokenIds& second) {
  std::vector<int64_t> lengths(second.size() + 1);
  for (const int32_t id : first) {
    int64_t diagonal = 0;
    for (size_t i = 1; i < lengths.size(); ++i) {
      const int64_t longest =
          id == second[i - 1] ? diagonal + 1 : std::max(lengths[i], lengths[i - 1]);
      diagonal = std::exchange(lengths[i], longest);
    }
  }
  return lengths.back();
}

InferenceOptions decoding_options(InferenceOptions options) {
  options.batch_size = options.batch_size.value_or(kSequencesPerPass);
  return options;
}

GenerationOptions greedy(int64_t length) {
  return {.max_tokens = length, .smaller_job = "A smaller --sample or --batch-size"};
}

}  // namespace

std::vector<Continuation> continue_samples(const InferenceOptions& options,
                                           const InferenceSite& site,
                                           std::span<const RecordSet* const> sets, int64_t count) {
  std::vector<Continuation> sample;
  std::vector<TokenIds> prompts;
  for (const RecordSet* set : sets) {
    const int64_t records = std::ssize(set->records());
    const int64_t wanted = std::ssize(sample) + count;
    for (int64_t turn = 0; turn < records && std::ssize(sample) < wanted; ++turn) {
      const int64_t place = permuted(turn, records, options.seed);
      const Record& record = set->records()[place];
      if (!record.is_judged()) continue;
      sample.push_back({set, place});
      prompts.push_back(set->read({set->window_of(record).begin, record.suffix.begin}).ids);
    }
  }

  const int64_t length = sets.front()->options().suffix_tokens;
  const std::vector<TokenIds> decoded =
      generate(decoding_options(options), site, greedy(length), prompts);
  for (size_t i = 0; i < sample.size(); ++i) {
    const RecordSet& set = *sample[i].set;
    const TokenIds suffix = set.read(set.records()[sample[i].place].suffix).ids;
    sample[i].rouge_l = static_cast<double>(common_subsequence_length(suffix, decoded[i])) /
                        static_cast<double>(length);
  }
  return sample;
}

LeastMemory least_for_samples(const InferenceOptions& options, int64_t row_length,
                              int64_t suffix_tokens, int64_t count) {
  return least_for_generation(decoding_options(options), greedy(suffix_tokens), count,
                              row_length - suffix_tokens);
}

}  // namespace tiercel
