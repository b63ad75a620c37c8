#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "tiercel/core/pages.h"
#include "tiercel/store/chunk_store.h"

namespace tiercel {

/// Frames of memory in front of a chunk store, for work that may take the chunks in any order.
///
/// A sweep starts with the chunks that are still in memory, which saves each a write and a read,
/// and takes the others ascending and descending in turn. Once a chunk is done with, its frame is
/// written and filled with a later one, while the work goes on in the other frames. Between sweeps
/// nothing is in flight.
class ChunkCache {
 public:
  using OpenStore = std::function<std::unique_ptr<ChunkStore>()>;
  using Visit = std::function<void(ChunkId, std::byte*)>;
  enum class Access : uint8_t { read, modify };

  ChunkCache(int64_t most_frames, int64_t frame_bytes, OpenStore open);

  /// Opened on first use, which chunks that all fit in the frames never make.
  ChunkStore& store();
  void close_store() { store_.reset(); }
  /// Whether transfers wait for a path that is full or away.
  bool is_paused() const { return store_ && store_->is_paused(); }
  /// Nothing until the store is open.
  std::vector<PathStatus> paths() const;

  /// Makes room for chunks of these sizes, or throws and changes nothing. A chunk holds arbitrary
  /// bytes until it is modified, and may shrink only if `forget` follows.
  void reserve(std::vector<int64_t> sizes);
  /// Drops every chunk's content.
  void forget();

  /// Visits each of the ascending `chunks` once. If a transfer, a visit or `check_interruption`
  /// throws, the sweep ends there, and no chunk has lost its content.
  void sweep(std::vector<ChunkId> chunks, Access access, const Visit& visit);

 private:
  /// While `ready` is pending, the store's threads own the rest.
  struct Frame {
    Pages memory;
    std::optional<ChunkId> chunk;
    bool dirty = false;
    std::future<void> ready;
  };

  void replace(Frame& frame, ChunkId chunk);
  void fill(Frame& frame, ChunkId chunk, const Completion& done);
  void abandon_transfers();

  int64_t most_frames_;
  int64_t frame_bytes_;
  OpenStore open_;
  std::deque<Frame> frames_;
  std::vector<int64_t> sizes_;
  std::vector<int64_t> stored_bytes_;  ///< Of each chunk's last write, or 0 before the first.
  bool descending_ = false;
  std::unique_ptr<ChunkStore> store_;  ///< Last, so that it closes before the frames go.
};

}  // namespace tiercel
