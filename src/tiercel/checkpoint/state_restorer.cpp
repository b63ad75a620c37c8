#include "tiercel/checkpoint/state_restorer.h"

#include "tiercel/checkpoint/int8_moments.h"

namespace tiercel {
namespace {

constexpr int64_t kRestoredValues = 256 * kMomentBlockValues;

std::vector<NamedBlock> blocks_of(const Parameter& parameter, const Shard& shard) {
  return blocks_of(parameter, shard, {0, shard.weights.size()});
}

std::vector<NamedBlock> trained_blocks(const std::vector<Parameter>& parameters,
                                       const ShardedState& state) {
  std::vector<NamedBlock> all;
  for (ParameterId id = 0; id < std::ssize(parameters); ++id) {
    if (state.shard(id).frozen()) continue;
    const std::vector<NamedBlock> blocks = blocks_of(parameters[id], state.shard(id));
    all.insert(all.end(), blocks.begin(), blocks.end());
  }
  return all;
}

StateArray array_for(MomentArray which) {
  if (which == MomentArray::scales) return StateArray::scales;
  return which == MomentArray::first ? StateArray::first_moment : StateArray::second_moment;
}

std::span<const float> block_at(std::span<const float> values, int64_t first) {
  return values.subspan(first, std::min(kMomentBlockValues, std::ssize(values) - first));
}

}  // namespace

StateRestorer::StateRestorer(const std::filesystem::path& folder, const Manifest& manifest,
                             const std::vector<Parameter>& parameters, const ShardedState& state,
                             int rank)
    : parameters_(parameters),
      state_(state),
      stored_(folder, manifest, trained_blocks(parameters, state), rank) {}

void StateRestorer::read_master(ParameterId parameter, std::span<float> master) {
  stored_.read(StateArray::weights, blocks_of(parameters_[parameter], state_.shard(parameter)),
               master);
}

template <typename Use>
void StateRestorer::for_each_run(ParameterId parameter, StateArray moment, Use use) {
  const Shard& shard = state_.shard(parameter);
  for (int64_t first = 0; first < shard.weights.size(); first += kRestoredValues) {
    const Range values = Range{first, first + kRestoredValues}.intersect({0, shard.weights.size()});
    run_.resize(values.size());
    stored_.read(moment, blocks_of(parameters_[parameter], shard, values), run_);
    use(first, std::span<const float>(run_));
  }
}

void StateRestorer::read_moments(ParameterId parameter, MomentArray which, Tensor target) {
  const Shard& shard = state_.shard(parameter);
  const StateArray array = array_for(which);
  const std::span bytes(static_cast<std::byte*>(target.data), array_of(shard, array).bytes());
  if (shard.scales && stored_.copy_int8(array, blocks_of(parameters_[parameter], shard),
                                        shard.weights.size(), bytes)) {
    return;
  }
  if (array == StateArray::scales) return convert_scales(parameter, target.values<float>());
  convert_moment(parameter, array, target);
}

void StateRestorer::convert_scales(ParameterId parameter, std::span<float> scales) {
  for (const bool second : {false, true}) {
    const StateArray moment = second ? StateArray::second_moment : StateArray::first_moment;
    for_each_run(parameter, moment, [&](int64_t first, std::span<const float> values) {
      for (int64_t i = 0; i < std::ssize(values); i += kMomentBlockValues) {
        const int64_t block = (first + i) / kMomentBlockValues;
        scales[2 * block + (second ? 1 : 0)] = moment_scale(second, block_at(values, i));
      }
    });
  }
}

void StateRestorer::convert_moment(ParameterId parameter, StateArray moment, Tensor target) {
  const bool second = moment == StateArray::second_moment;
  for_each_run(parameter, moment, [&](int64_t first, std::span<const float> values) {
    if (target.dtype == DType::f32) {
      std::ranges::copy(values, target.row<float>(0) + first);
    } else if (target.dtype == DType::bf16) {
      std::ranges::transform(values, target.row<BFloat16>(0) + first, to_bfloat16);
    } else {
      for (int64_t i = 0; i < std::ssize(values); i += kMomentBlockValues) {
        const std::span block = block_at(values, i);
        const float scale = moment_scale(second, block);
        std::ranges::transform(block, target.row<uint8_t>(0) + first + i,
                               [&](float value) { return encode_moment(second, value, scale); });
      }
    }
  });
}

}  // namespace tiercel
