#pragma once

#include <vector>

#include "tiercel/optim/weight_flow.h"
#include "tiercel/passes/step_program.h"

namespace tiercel {

/// Writes a forward pass that changes no weight and keeps nothing for a backward pass. Like a step,
/// it is layer-major, and so fetches each weight once.
class ForwardWriter final : ParameterAccess {
 public:
  ForwardWriter(Program& program, const TrainingJob& job);

  Pass& pass() { return pass_; }

  /// Writes the embedding and the first `blocks` blocks, and returns each micro-batch's hidden
  /// state. The next stage's weights can then be asked for: after all blocks, those of the head.
  std::vector<Value> hidden_states(std::span<const MicroBatch> batches, size_t blocks);

 private:
  void begin_stage();

  Value weights(ParameterId parameter) override { return weights_.weights(parameter); }
  Value gradient(ParameterId /*parameter*/) override { return {}; }
  void add_product(ParameterId /*parameter*/, Value /*dy*/, Value /*x*/,
                   const RowGroups& /*groups*/) override {}
  void pause(ParameterId /*parameter*/) override {}
  void finish(ParameterId /*parameter*/) override {}

  const TrainingJob& job_;
  Pass pass_;
  WeightFlow weights_;
};

}  // namespace tiercel
