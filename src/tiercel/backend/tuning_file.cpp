#include "tiercel/backend/tuning_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <utility>

#include "tiercel/core/machine_cache.h"

namespace tiercel {
namespace {

/// Raise this whenever a strategy's name comes to mean something else.
constexpr int kFormatVersion = 1;
/// Room for 20,000 shapes. A larger file is read this far and no longer added to.
constexpr int64_t kMostFileBytes = 1024 * 1024;

/// The file, locked against other processes until this object ends.
class LockedFile {
 public:
  explicit LockedFile(const std::filesystem::path& path) {
    constexpr int kFlags = O_CLOEXEC | O_NONBLOCK;
    descriptor_ = open(path.c_str(), kFlags | O_RDWR | O_CREAT | O_APPEND, 0666);
    writable_ = descriptor_ >= 0 && await_lock(descriptor_);
    if (descriptor_ < 0) descriptor_ = open(path.c_str(), kFlags | O_RDONLY);
  }
  ~LockedFile() {
    if (descriptor_ >= 0) close(descriptor_);
  }
  LockedFile(const LockedFile&) = delete;
  LockedFile& operator=(const LockedFile&) = delete;

  bool writable() const { return writable_; }

  std::string read() const {
    struct stat status {};
    if (fstat(descriptor_, &status) != 0) return {};
    std::string text(static_cast<size_t>(std::min<int64_t>(status.st_size, kMostFileBytes)), '\0');
    text.resize(
        static_cast<size_t>(std::max<ssize_t>(pread(descriptor_, text.data(), text.size(), 0), 0)));
    return text;
  }

  bool append(std::string_view text) const {
    return write(descriptor_, text.data(), text.size()) == static_cast<ssize_t>(text.size());
  }

 private:
  int descriptor_ = -1;
  bool writable_ = false;
};

/// Only whole lines count, so damage costs no more than the lines that it touches.
std::optional<size_t> find_choice(std::string_view text, const std::string& key,
                                  std::span<const std::string_view> names) {
  std::optional<size_t> first;
  size_t first_offset = std::string_view::npos;
  for (size_t index = 0; index < names.size(); ++index) {
    const size_t offset = text.find(fmt::format("\n{} {}\n", key, names[index]));
    if (offset >= first_offset) continue;
    first = index;
    first_offset = offset;
  }
  return first;
}

}  // namespace

TuningFile::TuningFile(const std::filesystem::path& folder, std::string machine)
    : machine_(std::move(machine)),
      path_(folder / (machine_cache_stem("matmul", kFormatVersion, machine_) + ".txt")) {}

std::optional<size_t> TuningFile::choose(const std::string& key,
                                         std::span<const std::string_view> names,
                                         const std::function<size_t()>& measure) const {
  std::error_code ignored;
  std::filesystem::create_directories(path_.parent_path(), ignored);
  const LockedFile file(path_);
  const std::string text = file.read();
  if (const auto known = find_choice(text, key, names)) return known;
  if (!file.writable() || std::ssize(text) >= kMostFileBytes) return std::nullopt;

  // The mark spoils a line that was cut short, which a bare newline might complete.
  std::string lines = text.empty() ? "# " + machine_ + "\n" : (text.ends_with('\n') ? "" : "?\n");
  lines += fmt::format("{} {}\n", key, names[measure()]);
  if (!file.append(lines)) return std::nullopt;
  return find_choice(file.read(), key, names);
}

}  // namespace tiercel
