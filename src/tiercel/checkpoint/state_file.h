#pragma once

#include <array>
#include <atomic>
#include <filesystem>
#include <functional>
#include <future>
#include <optional>
#include <vector>

#include "tiercel/checkpoint/manifest.h"
#include "tiercel/core/content.h"
#include "tiercel/core/pages.h"
#include "tiercel/core/thread_pool.h"
#include "tiercel/core/units.h"
#include "tiercel/schedule/executor/state_sink.h"

// Every file of a checkpoint is checked in blocks. Its own checksum is that of its blocks'.

namespace tiercel {

inline constexpr int64_t kCheckpointBlockBytes = kMiB;
/// Together they fill whole huge pages, which the kernel pins for a direct write far faster.
inline constexpr size_t kCheckpointBuffers = 4;

/// Writes a file from start to end, past the page cache where it can, while the next block is
/// filled. Throws a RunError that names the file.
class StateFileWriter {
 public:
  /// Claims the disk space for `expected_bytes` at once. At least as many must follow.
  StateFileWriter(const std::filesystem::path& path, int64_t expected_bytes);

  int64_t bytes() const { return bytes_; }
  /// Appends the bytes that `read` gives for the offsets of `range`.
  void append(Range range, const StateSink::ChunkReader& read);
  void append(std::string_view text);
  /// Adds the blocks' checksums, syncs, and returns the file's checksum.
  uint64_t finish();

 private:
  std::span<std::byte> buffer(int64_t block) const;
  void write_block(int64_t block);
  void stop_writing_directly();

  File file_;
  std::atomic<bool> direct_ = false;
  Pages buffers_;
  int64_t bytes_ = 0;
  std::vector<uint64_t> checksums_;
  std::array<std::future<void>, kCheckpointBuffers> writes_;  ///< By buffer.
  /// Last, because its destructor waits for the writes.
  ThreadPool writers_{kCheckpointBuffers};
};

/// Reads the state files of a checkpoint, one open at a time, and checks every block that it
/// touches. Throws an error that names the file if that is absent or damaged.
class StateFileReader {
 public:
  StateFileReader(std::filesystem::path folder, std::vector<StateFileInfo> files);

  const std::vector<StateFileInfo>& files() const { return files_; }
  std::filesystem::path path(int file) const;

  void read(int file, int64_t offset, std::span<std::byte> bytes);
  std::string read_text(int file, int64_t offset, int64_t bytes);
  /// Reads a whole file, and tells `poll` the part that is done.
  void verify(int file, const std::function<void(double)>& poll);

 private:
  struct Cached {
    int file = -1;
    int64_t block = 0;
    int64_t last_use = 0;
  };

  const File& open(int file);
  std::span<const std::byte> load(int file, int64_t block);

  std::filesystem::path folder_;
  std::vector<StateFileInfo> files_;
  std::optional<File> open_;
  int open_index_ = -1;
  Pages buffers_;
  std::array<Cached, kCheckpointBuffers> cached_;
  int64_t uses_ = 0;
};

/// Copies a small file into a checkpoint's folder, and syncs it.
CompanionFile copy_companion(const Content& source, const std::filesystem::path& folder,
                             const std::string& name);
/// Gives one to `take` in pieces, if that is given. Throws an error that names the file unless it
/// is as the manifest says.
void read_companion(const std::filesystem::path& folder, const CompanionFile& expected,
                    const std::function<void(std::string_view)>& take = {});

}  // namespace tiercel
