#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <string_view>

#include "tiercel/core/error.h"

namespace tiercel {

/// What users type for one of an option's choices, and what checkpoints store.
template <typename Value>
struct Word {
  std::string_view text;
  Value value;
};

/// All the choices of an option, in the order of its help.
template <typename Value, size_t Count>
using Words = std::array<Word<Value>, Count>;

template <typename Value, size_t Count>
std::string_view word_for(const Words<Value, Count>& words, Value value) {
  const auto found = std::ranges::find(words, value, &Word<Value>::value);
  TIERCEL_ASSERT(found != words.end());
  return found->text;
}

template <typename Value, size_t Count>
std::optional<Value> meaning_of(const Words<Value, Count>& words, std::string_view text) {
  const auto found = std::ranges::find(words, text, &Word<Value>::text);
  return found == words.end() ? std::nullopt : std::optional(found->value);
}

}  // namespace tiercel
