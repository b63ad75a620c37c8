#pragma once

#include <span>
#include <vector>

#include "tiercel/model/blocks/token_rows.h"

namespace tiercel {

class OwnerAccess;

/// A rank's block of a matrix with a row for each id: ids are split on X, and columns on Y.
struct IdTable {
  int64_t first_id = 0;
  int64_t width = 0;
  TokenRows trained;
  std::vector<Tile> tiles;

  IdTable() = default;
  IdTable(ParameterTable& table, TensorId tensor);

  Range ids() const { return {first_id, first_id + tiles.back().rows.end}; }
  Value weights(const Pass& pass, const Tile& tile) const {
    return trained.applied_to(pass, tile.parameter, first_id + tile.rows.begin);
  }
};

/// Adds to each row of `hidden` the row of its id, if `table` has it.
void add_lookup(Program& program, Value table, int64_t first_id, Value ids, Value hidden);
/// The reverse, which leaves out the row of `frozen_id`.
void add_lookup_backward(Program& program, Value gradient, int64_t first_id, int64_t frozen_id,
                         Value ids, Value dhidden);

/// Looks up each token, and its position if the model learns those. It works a tile at a time,
/// so the table is never needed whole.
class Embedding {
 public:
  explicit Embedding(ParameterTable& table);

  const IdTable& tokens() const { return tokens_; }

  /// The hidden state of each micro-batch. With `owners`, the token table is not gathered.
  std::vector<Value> forward(const Pass& pass, std::span<const MicroBatch> batches,
                             OwnerAccess* owners = nullptr) const;
  void backward(const Pass& pass, std::span<const MicroBatch> batches, std::vector<Value> dhidden,
                OwnerAccess* owners) const;

 private:
  IdTable tokens_;
  IdTable positions_;
  int64_t padding_token_;  ///< As in PyTorch, looking it up gives its row no gradient.
  float scale_;
};

}  // namespace tiercel
