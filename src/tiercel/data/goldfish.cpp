#include "tiercel/data/goldfish.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "tiercel/core/error.h"
#include "tiercel/core/range.h"
#include "tiercel/data/window_hash.h"

namespace tiercel {
namespace {

constexpr int64_t kLongestGoldfishContext = 4096;
/// With the usual context, these are the targets of an answer that its prompt would have a say in.
constexpr int64_t kOpeningTokens = 13;
/// The stop token, and the line break that some collators count to the answer after it.
constexpr int64_t kClosingTokens = 2;
/// Answers that agree for so long are one passage. A shorter one may be all that there is to learn,
/// such as the name of a class.
constexpr int64_t kTellingTokens = 32;

/// What decides the opening of an answer, in place of a context that many answers share.
WindowHash hash_of_answer(const WindowHash& so_far, std::span<const int32_t> answer) {
  WindowHash hash = std::ssize(answer) < kTellingTokens ? so_far : WindowHash(0);
  for (const int32_t id : answer | std::views::take(kTellingTokens)) hash.add(id);
  return hash;
}

}  // namespace

void check_goldfish(const Goldfish& goldfish, std::string_view one_in_name,
                    std::string_view context_name) {
  if (goldfish.one_in < 2) {
    throw UserError("{} cannot be {}. It must be 2 or more: 4 drops one target in four.",
                    one_in_name, goldfish.one_in);
  }
  if (goldfish.context < 1 || goldfish.context > kLongestGoldfishContext) {
    throw UserError("{} cannot be {}. It must be from 1 to {} tokens.", context_name,
                    goldfish.context, kLongestGoldfishContext);
  }
}

std::optional<Goldfish> resolve_goldfish(std::optional<int64_t> one_in,
                                         std::optional<int64_t> context) {
  if (!one_in && context) {
    throw UserError("--goldfish-context does nothing alone. Add --goldfish 4, or leave it out.");
  }
  if (!one_in) return std::nullopt;
  const Goldfish goldfish{*one_in, context.value_or(Goldfish{}.context)};
  check_goldfish(goldfish, "--goldfish", "--goldfish-context");
  return goldfish;
}

int64_t drop_targets(const Goldfish& goldfish, std::span<const int32_t> ids,
                     std::span<int32_t> labels) {
  TIERCEL_ASSERT(goldfish.one_in >= 2 && goldfish.context >= 1 && labels.size() <= ids.size());
  const int64_t lead = std::ssize(ids) - std::ssize(labels);
  const uint64_t threshold = std::numeric_limits<uint64_t>::max() / goldfish.one_in;
  WindowHash window(goldfish.context);
  WindowHash so_far(0);
  WindowHash answer_hash(0);
  Range answer;  // The last one that began.
  int64_t dropped = 0;
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    so_far.add(ids[i]);
    if (const int64_t place = i - lead; place >= 0) {
      int32_t& label = labels[place];
      if (goldfish.knows_answers && label < 0 && place > 0) {
        answer = {i + 1, i + 1};
        while (answer.end < std::ssize(ids) && labels[answer.end - lead] >= 0) ++answer.end;
        answer_hash = hash_of_answer(so_far, ids.subspan(answer.begin, answer.size()));
      }
      uint64_t hash = window.value();
      if (answer.contains(i) && i - answer.begin < std::min(goldfish.context, kOpeningTokens)) {
        WindowHash own = answer_hash;
        own.add(static_cast<uint32_t>(i - answer.begin));
        hash = own.value();
      }
      const bool is_spared =
          answer.contains(i) && (i == answer.begin || answer.end - i <= kClosingTokens);
      // Without a branch, which the hash would make unpredictable.
      const int32_t drops = static_cast<int32_t>(hash <= threshold) & (is_spared ? 0 : 1);
      dropped += label >= 0 ? drops : 0;
      label |= -drops;
    }
    window.add(ids[i]);
    if (i >= goldfish.context) window.remove(ids[i - goldfish.context]);
  }
  return dropped;
}

}  // namespace tiercel
