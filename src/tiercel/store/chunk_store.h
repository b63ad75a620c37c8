#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tiercel/core/error.h"
#include "tiercel/core/range.h"

namespace tiercel {

using ChunkId = int32_t;

struct PathStatus {
  std::string name;                  ///< As the user wrote it, without options or credentials.
  int64_t bytes_read = 0;            ///< Of chunks since the store opened; probes do not count.
  int64_t bytes_written = 0;         ///< Likewise.
  double read_bytes_per_second = 0;  ///< The current estimate, like the next.
  double write_bytes_per_second = 0;
  double share = 0;            ///< Of new writes, from 0 to 1.
  int64_t capacity_bytes = 0;  ///< What this process may keep there.
  bool dropped = false;
};

struct StoreOptions {
  /// Each is a folder or s3://bucket/prefix, then optionally ",rate=200MB/s" and ",size=100GB".
  std::vector<std::string> paths;
  /// The ranks on this host, which divide each path's rate, size and free space among them.
  int host_ranks = 1;
  Warn warn;  ///< Called from any thread. It must neither wait nor use the store.
  /// Whether the processes of this host take turns at each disk.
  bool lock_devices = true;
  /// How long a transfer waits for storage that is full or away, before it fails.
  double timeout_seconds = 0;
};

/// Keeps chunks on any number of paths, as one tier. The store picks the path at each write.
///
/// Buffers are aligned to kPageBytes, are a multiple of it long, and stay untouched by the caller
/// until `done`. A chunk has one transfer in flight at most. Any thread may start transfers, any
/// number of them, without blocking; each path serves them about in that order. All scratch goes
/// with this object.
class ChunkStore {
 public:
  virtual ~ChunkStore() = default;

  /// Measures the paths' rates, in about a second and within `buffer`, which it overwrites.
  virtual void probe(std::span<std::byte> buffer) = 0;
  /// Throws a UserError unless the paths can hold `bytes` at once, in up to `chunks` chunks.
  virtual void reserve(int64_t bytes, int64_t chunks) = 0;

  /// Replaces the chunk's content. Fails only when no path takes it within the time-out.
  virtual void write(ChunkId chunk, std::span<const std::byte> bytes, Completion done) = 0;
  /// Gives exactly the bytes last written, or a RunError that names the path.
  virtual void read(ChunkId chunk, std::span<std::byte> bytes, Completion done) = 0;
  /// Has later writes of the chunk store each run of `part_bytes` so that it can be read alone.
  virtual void divide(ChunkId chunk, int64_t part_bytes) = 0;
  /// Like `read`, but only the `wanted` runs of the bytes are sure to be filled. Those are in
  /// order, and need no alignment. Of a divided chunk it reads just the pages of the parts that
  /// they touch.
  virtual void read_runs(ChunkId chunk, std::span<std::byte> bytes, std::span<const Range> wanted,
                         Completion done) = 0;
  /// Frees the chunk's space, if it has any. May be called from a Completion.
  virtual void discard(ChunkId chunk) = 0;
  /// Ends every started transfer soon, with or without an error, and waits for that.
  /// Must not be called from a Completion.
  virtual void cancel() = 0;

  /// Whether a transfer waits for storage that is full or away.
  virtual bool is_paused() const = 0;
  virtual std::vector<PathStatus> paths() const = 0;
  /// A bound on the resident memory that the store adds while it holds `stored_bytes`.
  virtual int64_t overhead_bytes(int64_t stored_bytes) const = 0;
};

/// Checks that each path can be written to, or throws a UserError, and removes what dead runs
/// left there. It is quick: rates are not measured yet.
std::unique_ptr<ChunkStore> open_chunk_store(const StoreOptions& options);

}  // namespace tiercel
