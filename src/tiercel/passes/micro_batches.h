#pragma once

#include <functional>
#include <vector>

#include "tiercel/data/batches.h"
#include "tiercel/data/row_fill.h"
#include "tiercel/model/config.h"
#include "tiercel/model/parts/pass.h"
#include "tiercel/model/parts/rotary.h"
#include "tiercel/passes/batching.h"

namespace tiercel {

/// Writes a row of the whole batch for a program that is running. It may be asked more than once.
using RowPort = std::function<void(int64_t row, const RowBuffers&)>;

/// `fill`, with the ids that `model` looks up for those that it gives. The targets stay.
RowPort as_looked_up(const ModelConfig& model, RowPort fill);

/// Room for one row.
class RowBuffer {
 public:
  explicit RowBuffer(int64_t length) : length_(length) {}

  /// The row is empty if `fill` leaves it alone.
  RowBuffers read(const RowPort& fill, int64_t row);

 private:
  int64_t length_;
  std::vector<int32_t> values_;  ///< Empty until it is used: most programs are only planned.
};

/// What a loss depends on of a row. That of the routers covers every token but the padding.
enum class Needed : uint8_t { up_to_last_target, all_tokens };

/// The micro-batches of a group, with the operations that write them. Each has room for full rows,
/// and holds the tokens that are `needed`, end to end. Its ids past those are -1. It gets
/// rotary tables of its own if those depend on the lengths of its documents.
std::vector<MicroBatch> read_micro_batches(Program& program, const GroupLayout& layout,
                                           int64_t row_length, RowFill expected,
                                           const RowPort& fill, const RotaryTables& rotary,
                                           Needed needed = Needed::up_to_last_target);

/// The same for generation, which has no targets, and computes every row in full.
std::vector<MicroBatch> read_full_rows(Program& program, const GroupLayout& layout,
                                       int64_t row_length, const RowPort& fill);

}  // namespace tiercel
