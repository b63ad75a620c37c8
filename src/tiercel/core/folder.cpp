#include "tiercel/core/folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "tiercel/core/error.h"

namespace tiercel {

void sync_folder(const std::filesystem::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const int failure = descriptor < 0 || fsync(descriptor) != 0 ? errno : 0;
  if (descriptor >= 0) close(descriptor);
  // Some network file systems cannot sync a folder.
  if (failure != 0 && failure != EINVAL) {
    throw RunError("cannot write {}: {}", folder.string(), system_message(failure));
  }
}

void make_folder(const std::filesystem::path& folder) {
  std::error_code error;
  create_directory(folder, error);
  if (error) throw RunError("cannot create {}: {}", folder.string(), error.message());
}

void move_into_place(const std::filesystem::path& from, const std::filesystem::path& to) {
  std::error_code error;
  rename(from, to, error);
  if (error) throw RunError("cannot write {}: {}", to.string(), error.message());
}

}  // namespace tiercel
