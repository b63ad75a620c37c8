#include "tiercel/store/file/file_path.h"

#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "tiercel/core/units.h"
#include "tiercel/store/file/extents.h"
#include "tiercel/store/file/io_queue.h"
#include "tiercel/store/file/scratch_folder.h"
#include "tiercel/store/text.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

constexpr int kDepth = 16;

std::string home_folder() {
  const char* const home = std::getenv("HOME");
  return home == nullptr ? "" : home;
}

/// The whole disk under a volume, where the system names one.
std::string device_under(const std::string& volume) {
  std::error_code error;
  const fs::path block = fs::canonical("/sys/dev/block/" + volume, error);
  if (error) return volume;
  return fs::exists(block / "partition", error) ? block.parent_path() : block;
}

/// Leaves a little for the file system's own records, and for other programs' small files.
int64_t usable_bytes(const struct statfs& volume) {
  if (volume.f_blocks == 0) return kUnknownFreeBytes;
  const auto bytes = static_cast<int64_t>(std::min(
      static_cast<double>(volume.f_bavail) * static_cast<double>(volume.f_frsize), 0x1p56));
  return bytes - std::min(bytes / 50, 256 * kMiB);
}

/// Writing past the limit would raise SIGXFSZ, which ends the process.
bool passes_file_size_limit(Place place) {
  rlimit limit{};
  return getrlimit(RLIMIT_FSIZE, &limit) == 0 &&
         static_cast<rlim_t>(place.address + place.bytes) > limit.rlim_cur;
}

class FilePath final : public Path {
 public:
  FilePath(const std::string& folder, const Warn& warn)
      : scratch_(expand_home(folder, home_folder()), warn),
        queue_(open_io_queue(scratch_.chunks_descriptor(), kDepth)) {
    struct stat file {};
    struct statfs volume {};
    if (fstat(scratch_.chunks_descriptor(), &file) != 0 ||
        fstatfs(scratch_.chunks_descriptor(), &volume) != 0) {
      throw UserError("cannot examine {}: {}. Give --offload another folder.", folder,
                      system_message(errno));
    }
    const bool in_memory = volume.f_type == TMPFS_MAGIC || volume.f_type == RAMFS_MAGIC;
    if (in_memory) {
      warn(
          fmt::format("offload path {} is in RAM (tmpfs), so what goes there takes memory too. "
                      "Give --offload a folder on a disk.",
                      folder));
    }
    const std::string number = fmt::format("{}:{}", major(file.st_dev), minor(file.st_dev));
    traits_ = {.device = device_under(number),
               .volume = number,
               .free_bytes = usable_bytes(volume),
               .smallest_piece_bytes = kMiB / 4,
               .largest_piece_bytes = 2 * kMiB,
               .depth = kDepth,
               .takes_turns = !in_memory,
               .overhead_bytes = 2 * kMiB};
  }

  const PathTraits& traits() const override { return traits_; }

  Place allocate(int64_t bytes, int64_t limit_bytes) override {
    return extents_.allocate(bytes, limit_bytes);
  }
  void release(Place place) override { extents_.release(place); }
  void trim() override {
    // If this fails, the room is merely used again later.
    [[maybe_unused]] const int result = ftruncate(scratch_.chunks_descriptor(), extents_.end());
  }

  void write(Place place, const std::byte* bytes, Completion done) override {
    if (passes_file_size_limit(place)) {
      return done(
          PathFailure{.cause = system_message(EFBIG),
                      .remedy = "Raise the limit of `ulimit -f`, or add a path with --offload.",
                      .may_pass = false}
              .as_error());
    }
    queue_->submit({Direction::kWrite, place, const_cast<std::byte*>(bytes), std::move(done)});
  }
  void read(Place place, std::byte* bytes, Completion done) override {
    queue_->submit({Direction::kRead, place, bytes, std::move(done)});
  }
  /// A disk cannot be interrupted, and has little in flight.
  void cancel() override {}

 private:
  ScratchFolder scratch_;
  std::unique_ptr<IoQueue> queue_;
  Extents extents_;
  PathTraits traits_;
};

}  // namespace

std::unique_ptr<Path> open_file_path(const std::string& folder, const Warn& warn) {
  return std::make_unique<FilePath>(folder, warn);
}

}  // namespace tiercel
