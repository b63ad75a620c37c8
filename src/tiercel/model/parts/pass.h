#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tiercel/model/parts/matmul.h"
#include "tiercel/model/parts/parameters.h"
#include "tiercel/program/program.h"

namespace tiercel {

class SequenceCache;

/// How blocks reach weights and gradients, without knowing who owns them or when they are
/// updated. A matrix tile is rows × cols, and a vector is one row. A frozen parameter's gradient is
/// absent, and the calls that would change it do nothing.
class ParameterAccess {
 public:
  virtual ~ParameterAccess() = default;

  virtual Value weights(ParameterId parameter) = 0;
  /// The f32 gradient so far, to be added to.
  virtual Value gradient(ParameterId parameter) = 0;
  /// Adds dyᵀ · x to the gradient, once for each micro-batch. A tile of experts has a product for
  /// each of its `groups`, and any other has none of those.
  virtual void add_product(ParameterId parameter, Value dy, Value x, const RowGroups& groups) = 0;
  /// Says that no more is added to the gradient until much later in the step.
  virtual void pause(ParameterId parameter) = 0;
  /// Says that the gradient is complete.
  virtual void finish(ParameterId parameter) = 0;
};

/// How the tokens of a micro-batch form rows, in the run that is under way. As in Attention.
struct RowCuts {
  int64_t length = 0;
  std::vector<int64_t> ends;
};

/// What the embedding and the blocks hand to later blocks beside the hidden state, by name.
struct Handovers {
  std::map<std::string, Value> values;
  std::map<std::string, Value> gradients;  ///< What the backward pass hands back.
};

/// Some rows of the batch, without their padding. The values are i32 rows.
struct MicroBatch {
  Value ids;  ///< With an entry for each token, like the next.
  Value positions;
  Value predicting;               ///< The tokens that have a target, by their place in `ids`.
  Value targets;                  ///< Of those.
  const RowCuts* cuts = nullptr;  ///< Null if the rows are computed in full.
  bool last = false;              ///< Its backward pass completes the gradients.
  int64_t first_row = 0;          ///< In the whole batch.
  /// If there are any, these replace the tables of the Pass, and have a row for each token.
  std::vector<Value> rotations;
  Value rotation_rows;  ///< 0, 1, 2 and so on.
  Value is_real;        ///< As in Routing, where routers count.
  /// If present: for each token, the one whose experts it takes. In decoding, a sequence that has
  /// ended thus causes no read of its own.
  Value routed_like;
  std::shared_ptr<Handovers> handovers = std::make_shared<Handovers>();

  /// At most.
  int64_t tokens() const { return ids.cols; }
};

/// A temporary with a row for each used entry of the row `entries`.
inline Value row_for_each(Program& program, Value entries, DType dtype, int64_t cols) {
  return program.temporary_like({.rows = entries.cols, .used_rows = entries.used_cols}, dtype,
                                cols);
}

/// How a model's routers take part in the load-balancing loss.
struct RouterAccess {
  Value tallies;  ///< If they count: a row of sums for each.
  Value loads;    ///< As in RoutingGradients, like the next, which is read when the step runs.
  const float* balance = nullptr;
};

/// What all blocks share while they write one step into a program.
struct Pass {
  Program& program;
  ParameterAccess& parameters;
  DType dtype = DType::bf16;  ///< Of matmul operands. The residual stream is always f32.
  int64_t row_length = 0;
  const bool* whole_rows = nullptr;  ///< As in Attention, and read when the step runs.
  std::vector<Value> rotations;      ///< What RotaryTables wrote.
  /// In generation: a block starts it with each row, or extends it by rows of one token.
  const SequenceCache* cache = nullptr;
  bool extends_cache = false;
  double document_share = 1;  ///< As in RowFill.
  RouterAccess routers;
};

}  // namespace tiercel
