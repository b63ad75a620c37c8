#pragma once

#include <map>
#include <vector>

#include "tiercel/schedule/schedule.h"

namespace tiercel {

void merge(Frontier& into, const Frontier& other);

/// What has touched the chunks and the addresses of one tier, as a schedule is written in order.
class TierHazards {
 public:
  struct Resident {
    Range addresses;
    Frontier written{};  ///< What a reader waits for.
    Frontier used{};     ///< What a writer waits for.
  };

  explicit TierHazards(size_t chunk_count) : chunks_(chunk_count) {}

  Resident& operator[](ChunkId chunk) { return chunks_[chunk]; }

  /// The chunk's next use waits for the last users of these addresses.
  void arrive(ChunkId chunk, Range addresses);
  void leave(ChunkId chunk);

 private:
  using Runs = std::map<int64_t, Frontier>;

  Runs::iterator cut(int64_t address);

  std::vector<Resident> chunks_;
  /// What has to finish before each run of addresses is free. A run reaches to the next one.
  Runs freed_{{0, {}}};
};

}  // namespace tiercel
