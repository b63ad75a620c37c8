#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "tiercel/core/range.h"

namespace tiercel {

/// Finds blocks of a tensor by their `rows`. A stack of experts has some for each expert and rank.
template <typename Block>
class RowIndex {
 public:
  void add(Block block) {
    tallest_ = std::max(tallest_, block.rows.size());
    blocks_.push_back(std::move(block));
  }
  /// After the last `add`.
  void sort() { std::ranges::sort(blocks_, {}, first_row); }

  /// All that have any of these rows, and perhaps a few more.
  std::span<const Block> near(Range rows) const {
    return {std::ranges::upper_bound(blocks_, rows.begin - tallest_, {}, first_row),
            std::ranges::lower_bound(blocks_, rows.end, {}, first_row)};
  }

 private:
  static int64_t first_row(const Block& block) { return block.rows.begin; }

  std::vector<Block> blocks_;
  int64_t tallest_ = 0;
};

}  // namespace tiercel
