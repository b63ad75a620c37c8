#include "tiercel/optim/sharded_state.h"

#include <utility>

#include "tiercel/core/hash.h"
#include "tiercel/optim/moments.h"

namespace tiercel {
namespace {

constexpr int64_t kSectionAlignmentBytes = 256;

}  // namespace

Sharding::Sharding(const Parameter& parameter, const Grid& grid) {
  std::vector<Axis> candidates{Axis::z, Axis::d};
  candidates.insert(candidates.end(), parameter.replicated_on.begin(),
                    parameter.replicated_on.end());
  // With no update to share out, replicas keep their copies and send nothing.
  if (parameter.frozen) candidates = {Axis::z};
  if (parameter.in_place) std::erase(candidates, Axis::z);
  int64_t owners = 1;
  int64_t index = 0;
  for (const Axis axis : candidates) {
    if (grid.size(axis) == 1) continue;
    axes.push_back(axis);
    owners *= grid.size(axis);
    index = index * grid.size(axis) + grid.index(axis);
  }
  padded_size = round_up(parameter.size(), owners);
  owned = even_part(padded_size, owners, index);
}

ShardedState::ShardedState(const std::vector<Parameter>& parameters, const Grid& grid,
                           DType precision, const OptimizerSettings& settings, uint64_t seed) {
  // Numbers the values of one X × Y block; the seed sets the blocks apart.
  int64_t first_index = 0;
  for (const Parameter& parameter : parameters) {
    const auto block =
        static_cast<uint64_t>(grid.rank % grid.stride(parameter.in_place ? Axis::d : Axis::z));
    const DType dtype = parameter.is_vector ? DType::f32 : precision;
    const MomentFormat format = moments_of_parameter(settings.moments, parameter.is_vector);
    Shard shard{.sharding = Sharding(parameter, grid)};
    shard.weights = add_chunk(ChunkKind::weights, dtype, shard.sharding.owned.size());
    if (!parameter.frozen) {
      shard.gradient = add_chunk(ChunkKind::gradients, dtype, shard.sharding.owned.size());
      add_optimizer_chunk(shard, format);
    }
    updates_.push_back({.format = format,
                        .beta1 = settings.beta1,
                        .beta2 = settings.beta2,
                        .epsilon = settings.epsilon,
                        .weight_decay = parameter.is_vector ? 0 : settings.weight_decay,
                        .seed = mix_bits(seed, block),
                        .first_index = first_index + shard.sharding.owned.begin});
    first_index += shard.sharding.padded_size;
    shards_.push_back(std::move(shard));
  }
  add_state_for_groups();
}

void ShardedState::add_state_for_groups() {
  ShardedState state = *this;
  bool differs = false;
  for (Shard& shard : state.shards_) {
    if (shard.frozen() || !shard.sharding.axes.empty()) continue;
    differs |= std::exchange(shard.gradient.dtype, DType::f32) != DType::f32;
    state.chunks_[shard.gradient.chunk].bytes = shard.gradient.bytes();
  }
  if (differs) for_groups_ = std::make_shared<ShardedState>(std::move(state));
}

Value ShardedState::add_chunk(ChunkKind kind, DType dtype, int64_t count) {
  const Value value{static_cast<ChunkId>(chunks_.size()), dtype, 0, 1, count, count};
  chunks_.push_back({kind, value.bytes()});
  return value;
}

void ShardedState::add_optimizer_chunk(Shard& shard, MomentFormat format) {
  int64_t bytes = 0;
  const auto section = [&](DType dtype, int64_t count) {
    const Value value{static_cast<ChunkId>(chunks_.size()), dtype, bytes, 1, count, count};
    bytes += round_up(value.bytes(), kSectionAlignmentBytes);
    return value;
  };
  const int64_t count = shard.weights.size();
  if (shard.weights.dtype == DType::bf16) shard.remainder = section(DType::i16, count);
  shard.first_moment = section(moment_dtype(format), count);
  shard.second_moment = section(moment_dtype(format), count);
  if (has_moment_scales(format)) {
    shard.scales = section(DType::f32, moment_scales(format, {0, count}).size());
  }
  shard.optimizer = add_chunk(ChunkKind::optimizer, DType::f32, bytes / size_of(DType::f32));
}

void ShardedState::update(Program& program, bool on_host, ParameterId parameter,
                          const std::optional<PendingUpdate>* pending) const {
  const Shard& state = shard(parameter);
  if (state.frozen()) return;
  const Phase phase = program.phase();
  program.set_phase(Phase::update);
  program.compute_on(
      on_host || !program.has_device() ? Queue::host : Queue::device, {"adamw"},
      [fixed = updates_[parameter], pending](Backend& backend, Tensor gradient, Tensor weights,
                                             Tensor remainder, Tensor first_moment,
                                             Tensor second_moment, Tensor scales) {
        if (!pending->has_value()) return;
        AdamWUpdate update = fixed;
        update.gradient = gradient;
        update.weights = weights;
        update.remainder = remainder;
        update.first_moment = first_moment;
        update.second_moment = second_moment;
        update.scales = scales;
        update.step = (*pending)->step;
        update.learning_rate = (*pending)->learning_rate;
        update.gradient_scale = (*pending)->gradient_scale;
        backend.adamw(update);
      },
      in(state.gradient), inout(state.weights), inout(state.remainder), inout(state.first_moment),
      inout(state.second_moment), inout(state.scales));
  program.set_phase(phase);
}

}  // namespace tiercel
