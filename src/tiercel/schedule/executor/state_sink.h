#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "tiercel/store/chunk_store.h"

namespace tiercel {

/// Serves the checkpoint queue of a schedule.
class StateSink {
 public:
  /// Copies some bytes of a chunk from wherever it lies. Any one thread may call it.
  using ChunkReader = std::function<void(int64_t offset, std::span<std::byte> bytes)>;

  virtual ~StateSink() = default;

  /// Returns at once. The chunk stays as it is until `done`.
  virtual void take(ChunkId chunk, ChunkReader read, Completion done) = 0;
  /// Makes every `take`, started or to come, end soon.
  virtual void cancel() = 0;
};

}  // namespace tiercel
