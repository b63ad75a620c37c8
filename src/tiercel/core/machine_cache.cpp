#include "tiercel/core/machine_cache.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <span>
#include <stdexcept>

#include "tiercel/core/file.h"
#include "tiercel/core/hash.h"
#include "tiercel/core/units.h"

namespace tiercel {
namespace {

/// No sound file comes near it.
constexpr int64_t kMostCacheFileBytes = 16 * kMiB;

std::filesystem::path path_from_environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string cache_file_name(const CacheKind& kind, std::string_view machine) {
  uint64_t hash = 0;
  for (const char letter : machine) hash = mix_bits(hash, static_cast<unsigned char>(letter));
  return fmt::format("{}-v{}-{:016x}.{}", kind.name, kind.version, hash, kind.extension);
}

/// It has a file of its own, since a lock on a folder reaches no other host, and one on the cache
/// file would stay with the old file when that is replaced.
class WritersLock {
 public:
  explicit WritersLock(const std::string& path)
      : descriptor_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666)) {
    do {
      is_held_ = flock(descriptor_, LOCK_EX) == 0;
    } while (!is_held_ && errno == EINTR);
  }
  ~WritersLock() {
    if (descriptor_ >= 0) close(descriptor_);
  }
  WritersLock(const WritersLock&) = delete;
  WritersLock& operator=(const WritersLock&) = delete;

  bool is_held() const { return is_held_; }

 private:
  int descriptor_;
  bool is_held_ = false;
};

}  // namespace

std::filesystem::path cache_folder() {
  if (auto own = path_from_environment("TIERCEL_CACHE"); !own.empty()) return own;
  if (auto user = path_from_environment("XDG_CACHE_HOME"); user.is_absolute()) {
    return user / "tiercel";
  }
  if (auto home = path_from_environment("HOME"); !home.empty()) return home / ".cache/tiercel";
  return {};
}

MachineCacheFile::MachineCacheFile(const std::filesystem::path& folder, const CacheKind& kind,
                                   std::string_view machine)
    : path_(folder.empty() ? folder : folder / cache_file_name(kind, machine)),
      needs_lock_(kind.needs_lock) {}

std::string MachineCacheFile::read() const {
  try {
    const File file = File::open(path_);
    std::string text(std::min(file.size(), kMostCacheFileBytes), '\0');
    file.read_at(0, std::as_writable_bytes(std::span(text)));
    return text;
  } catch (const std::runtime_error&) {
    return {};
  }
}

bool MachineCacheFile::update(const Change& change) const {
  if (path_.empty()) return false;
  std::error_code ignored;
  create_directories(path_.parent_path(), ignored);
  const WritersLock lock(path_.string() + ".lock");
  if (needs_lock_ && !lock.is_held()) return false;
  const std::optional<std::string> text = change(read());
  if (!text) return false;
  const std::filesystem::path draft = fmt::format("{}.{}", path_.string(), gettid());
  try {
    File::create(draft).append(*text);
    rename(draft, path_);
    return true;
  } catch (const std::runtime_error&) {
    remove(draft, ignored);
    return false;
  }
}

}  // namespace tiercel
