#pragma once

#include <optional>
#include <vector>

#include "tiercel/model/parts/pass.h"

namespace tiercel {

/// The rows that an adapter trains of a frozen embedding or head, and which stand in for the
/// table's own. Every rank on X has them all, and uses those of its share of the ids.
class TokenRows {
 public:
  TokenRows() = default;
  /// Does nothing if the table `ids` has no trained tokens. Must come before the table's tiles, so
  /// that gathering it does not gather all of those.
  TokenRows(ParameterTable& table, TensorId ids);

  std::optional<ParameterId> parameter() const { return parameter_; }

  /// A tile of the table, whose first row is that of `first_id`, or a copy with these rows in it.
  Value applied_to(const Pass& pass, ParameterId tile, int64_t first_id) const;

  /// For the embedding. `own_ids` is this rank's share.
  void add_lookup_gradient(const Pass& pass, Range own_ids, int64_t frozen_id, Value ids,
                           Value dhidden) const;
  /// For the head, from the gradient of one tile's logits.
  void add_head_gradient(const Pass& pass, int64_t first_id, Value dlogits, Value x) const;
  void finish(const Pass& pass) const;

 private:
  /// Consecutive ids that have consecutive rows.
  struct Run {
    Range ids;
    int64_t first_row = 0;

    Range rows() const { return ids.shifted(first_row - ids.begin); }
  };

  std::vector<Run> runs_within(Range ids) const;

  std::optional<ParameterId> parameter_;
  std::vector<Run> runs_;
};

}  // namespace tiercel
