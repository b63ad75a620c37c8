#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "tiercel/model/parts/matmul.h"
#include "tiercel/optim/sharded_state.h"

namespace tiercel {

/// Takes gradients from the layers to their owners: sums them in fp32 over the micro-batches of
/// all groups, rounds them once, reduce-scatters them, and counts each value once in the norm.
/// The first four operations are those of ParameterAccess.
class GradientFlow {
 public:
  struct Options {
    bool single_micro_batch = false;  ///< In the whole step.
    /// How many tiles may be on their way before computation waits for the first of them.
    int64_t tiles_in_flight = 0;
    Value squares;  ///< An f64 total, to which the squares of the owned gradients are added.
    /// Whether a paused gradient goes on to its owners, who finish it.
    bool owners_finish = false;
  };

  GradientFlow(Program& program, const std::vector<Parameter>& parameters,
               const ShardedState& state, const Options& options);

  Value gradient(ParameterId parameter);
  void add_product(ParameterId parameter, Value dy, Value x, const RowGroups& groups);
  void pause(ParameterId parameter);
  void finish(ParameterId parameter);
  /// In place of `finish`: lets `add` add the last terms to the f32 run that this rank owns.
  void finish_own(ParameterId parameter, const std::function<void(Value)>& add);

  /// Waits for all that is still on its way.
  void drain();

 private:
  struct Reduction {
    ParameterId parameter = 0;
    Value result;
    bool complete = true;
  };

  /// A row for a parameter's gradient. In the dtype that it is stored and sent in, it is padded.
  Value storage_for(ParameterId parameter, DType dtype);
  Value with_zero_padding(ParameterId parameter, DType dtype);
  Value shaped(ParameterId parameter, Value storage) const;
  void round(ParameterId parameter);
  void send(ParameterId parameter, bool complete);
  void settle_oldest();
  void count_in_norm(Value gradient);

  Program& program_;
  const std::vector<Parameter>& parameters_;
  const ShardedState& state_;
  Options options_;
  std::vector<Value> sums_;  ///< By parameter: the storage of its gradient so far.
  std::deque<Reduction> in_flight_;
  int64_t tiles_in_flight_ = 0;
};

}  // namespace tiercel
