#include "tiercel/schedule/executor/step_cutter.h"

namespace tiercel {

StepCutter::StepCutter(const ShardedState& state, ParameterId parameters)
    : is_trained_(state.chunks().size(), true) {
  for (ParameterId parameter = 0; parameter < parameters; ++parameter) {
    const Shard& shard = state.shard(parameter);
    if (shard.frozen()) is_trained_[shard.weights.chunk] = false;
  }
}

void StepCutter::cut(const std::exception_ptr& cause) {
  const std::scoped_lock lock(mutex_);
  if (!cause_) cause_ = cause;
  is_cut_ = true;
}

std::exception_ptr StepCutter::cause() const {
  const std::scoped_lock lock(mutex_);
  return cause_;
}

}  // namespace tiercel
