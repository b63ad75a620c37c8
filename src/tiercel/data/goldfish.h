#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace tiercel {

/// The goldfish loss (Hans et al., 2024) leaves some targets out, and the same ones wherever a
/// passage recurs. docs/memorization.md specifies the hash that picks them. It must never change:
/// a model that is trained further would learn the tokens that were kept from it.
struct Goldfish {
  int64_t one_in = 4;    ///< One in so many targets is dropped.
  int64_t context = 13;  ///< The tokens before a target that decide, or as many as there are.
  /// An answer is a run of targets after a prompt. Many prompts end alike, and many answers begin
  /// or end alike, so that all would lose the same token there. Their ends thus have a rule of
  /// their own.
  bool knows_answers = true;
};

/// Throws a UserError, which calls the two values by these names, if one is out of range.
void check_goldfish(const Goldfish& goldfish, std::string_view one_in_name,
                    std::string_view context_name);

/// What --goldfish and --goldfish-context ask for, or a UserError.
std::optional<Goldfish> resolve_goldfish(std::optional<int64_t> one_in,
                                         std::optional<int64_t> context);

/// Sets the labels of dropped tokens to -1, and returns how many of them were targets. `ids` are of
/// one document. `labels` go with the last of them, and those before reach back over the context
/// or to the document's start. Any label of -1 but the first is a prompt's.
int64_t drop_targets(const Goldfish& goldfish, std::span<const int32_t> ids,
                     std::span<int32_t> labels);

}  // namespace tiercel
