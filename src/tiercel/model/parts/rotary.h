#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "tiercel/model/parts/pass.h"
#include "tiercel/model/rotary_config.h"

namespace tiercel {

/// The distinct rotations among a model's blocks, and their tables of cosines and sines, as
/// Rotation takes them.
class RotaryTables {
 public:
  /// Returns the index of its table. There is none for no frequencies.
  std::optional<size_t> add(const RotaryConfig& rotary);

  /// Whether documents of up to `longest` tokens differ in their rotations. Then tokens at the same
  /// position cannot share a row of a table.
  bool vary_up_to(int64_t longest) const;
  /// Generation computes a sequence anew when it outgrows this length. 0 for never.
  int64_t restart_length() const;

  /// For a Pass, with a row for each position. There are none if they vary up to that length.
  std::vector<Value> write_for_positions(Program& program, int64_t row_length) const;
  /// For a Pass, with a row for the last token of each sequence. `lengths` is read when the program
  /// runs.
  std::vector<Value> write_for_last_tokens(Program& program,
                                           const std::vector<int64_t>& lengths) const;
  /// Gives the micro-batch its own. `lengths` has that of each token's whole document.
  void write_for_tokens(Program& program, MicroBatch& batch, Value lengths) const;

 private:
  std::vector<Value> write(Program& program, int64_t rows,
                           const std::function<int64_t(int64_t row)>& position_of) const;

  std::vector<RotaryConfig> rotations_;
};

/// Turns the heads of one block in place by their positions, or back in the backward pass.
class Rotary {
 public:
  /// The last three are as in Rotation.
  Rotary(RotaryTables& tables, const RotaryConfig& config, int64_t head_dim, int64_t first = 0,
         bool adjacent = false);

  void turn_queries(const Pass& pass, const MicroBatch& batch, Value x, bool back) const {
    if (query_table_) turn(pass, batch, *query_table_, x, back);
  }
  void turn_keys(const Pass& pass, const MicroBatch& batch, Value x, bool back) const {
    if (key_table_) turn(pass, batch, *key_table_, x, back);
  }

 private:
  void turn(const Pass& pass, const MicroBatch& batch, size_t table, Value x, bool back) const;

  std::optional<size_t> query_table_;
  std::optional<size_t> key_table_;
  int64_t head_dim_;
  int64_t first_;
  bool adjacent_;
};

}  // namespace tiercel
