#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <vector>

#include "tiercel/data/token_file.h"

namespace tiercel {

/// The tokens that were added to a tokenizer, such as those that end a turn.
struct AddedTokens {
  std::set<int64_t> all;
  std::set<int64_t> new_to_model;  ///< Those that only a new chat template gives a meaning.
};

/// The added tokens in the file `tokens` that an adapter cannot learn to use while their rows are
/// frozen: those that are new to the model, and those whose row the data needs and pre-training has
/// left untrained. Without `has_weights`, only the former.
std::vector<int64_t> choose_token_rows(const std::filesystem::path& model, bool has_weights,
                                       const std::filesystem::path& tokens,
                                       const AddedTokens& added, const Progress& progress);

}  // namespace tiercel
