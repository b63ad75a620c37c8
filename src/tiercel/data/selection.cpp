#include "tiercel/data/selection.h"

#include <algorithm>
#include <cmath>

#include "tiercel/data/packing.h"
#include "tiercel/data/permutation.h"

namespace tiercel {

Selection::Selection(const TokenFile& file, const BatchOptions& options)
    : records_(file.records()),
      share_(options.holdout),
      wants_held_out_(options.side == Side::held_out),
      key_(mix_bits(~options.seed)) {
  if (!(share_ >= 0 && share_ < 1)) {
    throw UserError("--holdout cannot be {}. Give a share below 1, such as 0.05.", share_);
  }
  held_out_records_ = std::min(std::max<int64_t>(std::llround(share_ * records_), 1), records_ - 1);
  longest_undivided_ =
      std::max<int64_t>(std::llround(share_ * file.header().tokens), options.row_length);
}

bool Selection::narrow(Document& document) const {
  if (share_ == 0) return !wants_held_out_;
  Range& tokens = document.tokens;
  if (document.whole || tokens.size() <= longest_undivided_) {
    // Only a damaged file has a record beyond its last.
    const int64_t record = std::min(document.record, records_ - 1);
    return (permuted(record, records_, key_) < held_out_records_) == wants_held_out_;
  }
  const int64_t cut =
      tokens.end - std::max<int64_t>(std::llround(share_ * tokens.size()), kShortestPiece);
  (wants_held_out_ ? tokens.begin : tokens.end) = cut;
  document.targets = std::max<int64_t>(tokens.size() - 1, 0);
  return true;
}

}  // namespace tiercel
