#pragma once

#include "tiercel/checkpoint/stored_state.h"
#include "tiercel/passes/transfer_programs.h"

namespace tiercel {

/// Gives one rank its shards of a checkpoint. The grid and the formats that wrote it get the same
/// bits back. Any other gets the same values, except that smaller moments are rounded once.
class StateRestorer {
 public:
  /// Throws a UserError if the checkpoint is not of these parameters.
  StateRestorer(const std::filesystem::path& folder, const Manifest& manifest,
                const std::vector<Parameter>& parameters, const ShardedState& state, int rank);

  void read_master(ParameterId parameter, std::span<float> master);
  void read_moments(ParameterId parameter, MomentArray which, Tensor target);

 private:
  /// Calls `use(first, values)` for one moment of a shard, in runs of whole int8 blocks.
  template <typename Use>
  void for_each_run(ParameterId parameter, StateArray moment, Use use);
  void convert_scales(ParameterId parameter, std::span<float> scales);
  void convert_moment(ParameterId parameter, StateArray moment, Tensor target);

  const std::vector<Parameter>& parameters_;
  const ShardedState& state_;
  StoredState stored_;
  std::vector<float> run_;
};

}  // namespace tiercel
