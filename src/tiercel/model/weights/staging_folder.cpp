#include "tiercel/model/weights/staging_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>
#include <vector>

#include "tiercel/core/error.h"
#include "tiercel/core/file.h"
#include "tiercel/core/folder.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

bool names_open_folder(const fs::path& path, int descriptor) {
  struct stat opened {};
  struct stat named {};
  return fstat(descriptor, &opened) == 0 && lstat(path.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

}  // namespace

StagingFolder::StagingFolder(fs::path target)
    : target_(std::move(target)), path_(target_ / kStagingName) {
  finish_recorded_save(target_);
  std::error_code error;
  made_target_ = fs::create_directories(target_, error);
  if (!error) fs::create_directory(path_, error);
  if (!error) lock_ = open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC | O_NOFOLLOW);
  if (lock_ < 0) {
    throw UserError("cannot write a model to {}: {}. Choose a folder that you can write to.",
                    target_.string(), error ? error.message() : system_message(errno));
  }
  // The lock ends with its process. A file system that has no locks goes without this check.
  if ((flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) ||
      has_recorded_save(target_)) {
    close(lock_);
    throw UserError("another run is writing a model to {}. Wait for it, or choose another folder.",
                    target_.string());
  }
  for (const fs::directory_entry& leftover : fs::directory_iterator(path_, error)) {
    fs::remove_all(leftover, error);
  }
}

StagingFolder::~StagingFolder() {
  // The target may have been removed, and be another run's by now.
  if (names_open_folder(path_, lock_) && !has_recorded_save(target_)) {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
    if (made_target_) rmdir(target_.c_str());
  }
  close(lock_);
}

void StagingFolder::write(const fs::path& name, std::string_view text) const {
  const File file = File::create(path_ / name);
  file.append(text);
  file.sync();
}

void StagingFolder::commit(Replacement replacement) const {
  if (!names_open_folder(path_, lock_)) throw RunError("{} has vanished", path_.string());
  replacement.removed.insert(displaced_.begin(), displaced_.end());
  commit_staged_files(target_, replacement);
  if (made_target_ && access((target_ / "..").c_str(), R_OK) == 0) sync_folder(target_ / "..");
}

}  // namespace tiercel
