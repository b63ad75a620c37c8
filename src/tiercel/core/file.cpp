#include "tiercel/core/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "tiercel/core/activity.h"
#include "tiercel/core/error.h"

namespace tiercel {
namespace {

/// Repeats `transfer(bytes done)` until `total` bytes have moved.
template <typename Transfer>
void transfer_all(const char* verb, const File& file, size_t total, Transfer transfer) {
  for (size_t done = 0; done < total;) {
    const ssize_t moved = transfer(done);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) {
      throw RunError("cannot {} {}: {}", verb, file.path().string(),
                     moved == 0 ? "the file ends early" : system_message(errno));
    }
    done += moved;
    note_progress();
  }
}

}  // namespace

File::File(std::filesystem::path path, int descriptor)
    : path_(std::move(path)), descriptor_(descriptor) {}

File File::open(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    throw UserError("cannot open {}: {}. Check the name and its permissions.", path.string(),
                    system_message(errno));
  }
  File file(path, descriptor);
  if (!std::filesystem::is_regular_file(path)) {
    throw UserError("{} is not a regular file. Name a file instead.", path.string());
  }
  return file;
}

File File::create(const std::filesystem::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor < 0) {
    throw UserError("cannot create {}: {}. Choose a place that you can write to.", path.string(),
                    system_message(errno));
  }
  return {path, descriptor};
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

int64_t File::size() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) {
    throw RunError("cannot examine {}: {}", path_.string(), system_message(errno));
  }
  return status.st_size;
}

bool File::is_still_named() const {
  struct stat opened {};
  struct stat named {};
  return fstat(descriptor_, &opened) == 0 && stat(path_.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

void File::read_at(int64_t offset, std::span<std::byte> bytes) const {
  transfer_all("read", *this, bytes.size(), [&](size_t done) {
    return pread(descriptor_, &bytes[done], bytes.size() - done, offset + static_cast<off_t>(done));
  });
}

void File::write_at(int64_t offset, std::span<const std::byte> bytes) const {
  transfer_all("write", *this, bytes.size(), [&](size_t done) {
    return pwrite(descriptor_, &bytes[done], bytes.size() - done,
                  offset + static_cast<off_t>(done));
  });
}

void File::append(std::string_view text) const {
  transfer_all("write", *this, text.size(),
               [&](size_t done) { return write(descriptor_, &text[done], text.size() - done); });
}

void File::sync() const {
  if (fsync(descriptor_) != 0) {
    throw RunError("cannot write {}: {}", path_.string(), system_message(errno));
  }
}

}  // namespace tiercel
