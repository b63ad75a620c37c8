#pragma once

#include <exception>
#include <span>
#include <utility>
#include <vector>

#include "tiercel/comm/communicator.h"
#include "tiercel/model/blocks/decoder.h"
#include "tiercel/model/weights/weights.h"

namespace tiercel {

/// Reads this rank's shard of a parameter, and nothing else of the model.
void read_shard(WeightSource& source, const Parameter& layout, const Grid& grid,
                std::span<float> master);

/// Brings every rank's shards to the first rank's writer a piece at a time, so that the ranks need
/// no shared file system and none holds the model.
class ShardCollector {
 public:
  /// `writer` is null on all ranks but the first.
  ShardCollector(const Decoder& decoder, Communicator& job, ModelWriter* writer);

  /// All ranks call this with the same parameter.
  void collect(ParameterId parameter, std::span<const float> master);
  /// The writer's error, after which it got no more. Thrown into a schedule, it would have cost the
  /// state.
  std::exception_ptr take_failure() { return std::exchange(failure_, nullptr); }

 private:
  void write(const Parameter& parameter, Range values, std::span<const float> master);

  Grid grid_;
  Communicator& job_;
  ModelWriter* writer_;
  /// The parameters of each place on X × Y, or on the other ranks just their own.
  std::vector<std::vector<Parameter>> layouts_;
  std::vector<float> piece_;
  std::exception_ptr failure_;
};

}  // namespace tiercel
