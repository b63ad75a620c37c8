#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "tiercel/model/parts/parameters.h"
#include "tiercel/optim/settings.h"
#include "tiercel/program/program.h"

namespace tiercel {

/// How a parameter's values are divided so that each has one owner on the whole grid. They are
/// padded with zeros, and cut into equal runs on each of `axes` in turn. A frozen parameter is
/// cut on Z alone, so each replica owns a copy. One that stays in place is not cut on Z.
struct Sharding {
  std::vector<Axis> axes;  ///< Z, D, then the replicated axes, leaving out any of one rank.
  int64_t padded_size = 0;
  Range owned;

  Sharding(const Parameter& parameter, const Grid& grid);
};

/// The state of a rank's run of one parameter. Each value is a row, in one of three chunks.
/// A frozen parameter has `weights` alone.
struct Shard {
  Sharding sharding;
  Value weights;
  Value gradient;
  Value optimizer;  ///< The whole chunk that holds the four below.
  Value remainder;
  Value first_moment;
  Value second_moment;
  Value scales;

  bool frozen() const { return !gradient; }
};

/// The numbers of an update that change from step to step.
struct PendingUpdate {
  int64_t step = 1;
  double learning_rate = 0;
  float gradient_scale = 1;
};

/// All the training state that a rank owns, laid out in chunks.
class ShardedState {
 public:
  ShardedState(const std::vector<Parameter>& parameters, const Grid& grid, DType precision,
               const OptimizerSettings& settings, uint64_t seed);

  const std::vector<Chunk>& chunks() const { return chunks_; }
  const Shard& shard(ParameterId parameter) const { return shards_[parameter]; }

  /// The same chunks for a step of several groups. A gradient that goes to no other rank is in fp32
  /// there, so that it is its own running sum and needs no second chunk.
  const ShardedState& for_groups() const { return for_groups_ ? *for_groups_ : *this; }

  /// Adds the AdamW update of one shard. `pending` is read when the program runs, and while it is
  /// empty the update does nothing. A frozen shard has none.
  void update(Program& program, bool on_host, ParameterId parameter,
              const std::optional<PendingUpdate>* pending) const;

 private:
  Value add_chunk(ChunkKind kind, DType dtype, int64_t count);
  void add_optimizer_chunk(Shard& shard, MomentFormat format);
  void add_state_for_groups();

  std::vector<Chunk> chunks_;
  std::vector<Shard> shards_;
  std::vector<AdamWUpdate> updates_;  ///< For each shard, the operands that never change.
  std::shared_ptr<const ShardedState> for_groups_;  ///< Null if it would be the same.
};

}  // namespace tiercel
