#include "tiercel/optim/weight_flow.h"

#include <utility>

namespace tiercel {

WeightFlow::WeightFlow(Program& program, const std::vector<Parameter>& parameters,
                       const ShardedState& state,
                       const std::vector<std::vector<ParameterId>>& stages, WeightPolicy policy,
                       const std::optional<PendingUpdate>* pending)
    : program_(program),
      parameters_(parameters),
      state_(state),
      policy_(policy),
      pending_(pending),
      gathered_(parameters.size()),
      current_request_(parameters.size()) {
  // Counted in tiles, not bytes, so that ranks with uneven shares gather in the same order.
  int64_t tiles = 0;
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    for (const ParameterId parameter : stages[stage]) {
      requests_.push_back({.parameter = parameter, .stage = stage, .tiles_before = tiles});
      if (!parameters[parameter].is_vector) ++tiles;
    }
  }
}

void WeightFlow::begin_stage() {
  for (; begun_ < requests_.size() && requests_[begun_].stage == next_stage_; ++begun_) {
    current_request_[requests_[begun_].parameter] = begun_;
  }
  ++next_stage_;
}

Value WeightFlow::weights(ParameterId parameter) {
  const Request& wanted = requests_[current_request_[parameter]];
  TIERCEL_ASSERT(wanted.parameter == parameter && wanted.stage + 1 == next_stage_);
  const int64_t horizon = wanted.tiles_before + policy_.tiles_ahead;
  while (served_ < requests_.size() &&
         (!wanted.whole || requests_[served_].tiles_before < horizon)) {
    serve(requests_[served_++]);
  }
  const TensorShape shape = parameters_[parameter].view_shape();
  return wanted.whole.reshaped(shape.rows, shape.cols);
}

Value WeightFlow::own_weights(ParameterId parameter) {
  update_once(parameter);
  return state_.shard(parameter).weights;
}

void WeightFlow::update_once(ParameterId parameter) {
  if (pending_ == nullptr || std::exchange(gathered_[parameter].updated, true)) return;
  const int64_t quota = policy_.host_updates_in_four;
  const bool on_host = !parameters_[parameter].is_vector && updated_tiles_++ * quota % 4 < quota;
  program_.only_in(Turn::first, [&] { state_.update(program_, on_host, parameter, pending_); });
}

Value WeightFlow::gather_once(Axis axis, Value part) {
  Value whole;
  program_.only_in(Turn::first, [&] { whole = program_.all_gather("gather weights", axis, part); });
  return whole;
}

void WeightFlow::serve(Request& request) {
  const Shard& shard = state_.shard(request.parameter);
  Gathered& gathered = gathered_[request.parameter];
  const bool is_vector = parameters_[request.parameter].is_vector;
  const bool keeps = is_vector || request.stage >= policy_.first_kept_stage;
  if (!gathered.z_part) {
    gathered.z_part = own_weights(request.parameter);
    const std::vector<Axis>& axes = shard.sharding.axes;
    for (auto axis = axes.rbegin(); axis != axes.rend() && *axis != Axis::z; ++axis) {
      gathered.z_part = gather_once(*axis, gathered.z_part);
    }
    const bool is_whole = axes.empty() || axes.front() != Axis::z;
    gathered.held = keeps || is_whole;
    if (gathered.held) {
      gathered.whole = is_whole ? gathered.z_part : gather_once(Axis::z, gathered.z_part);
    }
    program_.carry(gathered.held ? gathered.whole : gathered.z_part, ChunkKind::weights);
  }
  if (!gathered.held) {
    gathered.whole = program_.all_gather("gather weights", Axis::z, gathered.z_part);
    gathered.held = keeps;
  }
  request.whole = gathered.whole;
}

}  // namespace tiercel
