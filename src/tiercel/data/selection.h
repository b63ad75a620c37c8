#pragma once

#include <cstdint>

#include "tiercel/data/batches.h"
#include "tiercel/data/token_file.h"

namespace tiercel {

/// Decides which tokens of each document are on one side of the held-out share. The documents
/// of one record are always on the same side.
class Selection {
 public:
  Selection(const TokenFile& file, const BatchOptions& options);

  /// Narrows the document to its tokens on this side. Returns false if it is on the other.
  bool narrow(Document& document) const;

 private:
  int64_t records_;
  double share_;
  bool wants_held_out_;
  uint64_t key_;
  int64_t held_out_records_ = 0;
  int64_t longest_undivided_ = 0;
};

}  // namespace tiercel
