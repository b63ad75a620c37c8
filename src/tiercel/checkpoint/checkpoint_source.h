#pragma once

#include <vector>

#include "tiercel/job/progress.h"
#include "tiercel/optim/sharded_state.h"
#include "tiercel/passes/transfer_programs.h"
#include "tiercel/schedule/executor/executor.h"
#include "tiercel/schedule/executor/state_sink.h"

namespace tiercel {

/// All that checkpoints know of a training loop.
class CheckpointSource {
 public:
  virtual ~CheckpointSource() = default;

  virtual const std::vector<Parameter>& parameters() const = 0;
  virtual const ShardedState& state() const = 0;
  virtual const TrainingProgress& progress() const = 0;

  /// The next step or `save` hands over the state as the steps so far leave it.
  virtual void stream_state_to(StateSink& sink) = 0;
  /// Between any two steps, as often as need be. It applies the pending update, hands over this
  /// rank's shards, and changes no later step's bits.
  virtual void save(ShardPort write, const Executor::Poll& poll) = 0;
};

}  // namespace tiercel
