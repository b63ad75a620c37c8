#include "tiercel/store/file/scratch_folder.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>

#include "tiercel/core/error.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

constexpr const char* kChunksName = "chunks";
constexpr int64_t kLargestLeaseBytes = 4096;
/// Ends the lease of a run that holds a lock on it for as long as it lives.
constexpr std::string_view kLockedLine = "locked\n";
constexpr uint32_t kZfsMagic = 0x2fc12fc1;

/// Gives a descriptor that holds the file's lock, or -1. Only a file system that no other host
/// mounts is trusted with it, since some shared ones keep their locks within each host.
int lock_on_own_disk(const fs::path& file) {
  constexpr std::array<uint32_t, 7> kOwnDisks = {
      EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,    F2FS_SUPER_MAGIC,
      kZfsMagic,        TMPFS_MAGIC,     OVERLAYFS_SUPER_MAGIC};
  const int descriptor = open(file.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return -1;
  struct statfs volume {};
  if (fstatfs(descriptor, &volume) == 0 &&
      std::ranges::count(kOwnDisks, static_cast<uint32_t>(volume.f_type)) > 0 &&
      flock(descriptor, LOCK_EX | LOCK_NB) == 0) {
    return descriptor;
  }
  close(descriptor);
  return -1;
}

/// So a run that ended with its container, or with a reboot, does not keep its space for days.
bool has_lost_its_lock(std::string_view lease, const fs::path& file) {
  const int descriptor = lease.ends_with(kLockedLine) ? lock_on_own_disk(file) : -1;
  if (descriptor >= 0) close(descriptor);
  return descriptor >= 0;
}

/// Removes only the files that a run makes, and the lease last, so that a removal that is cut
/// short is taken up again.
void remove_scratch(const fs::path& folder) {
  if (unlink((folder / kChunksName).c_str()) != 0 && errno != ENOENT) return;
  unlink((folder / kLeaseName).c_str());
  rmdir(folder.c_str());
}

void remove_if_abandoned(const fs::path& folder, time_t storage_now, SilentScratch& silent) {
  struct stat status {};
  if (lstat(folder.c_str(), &status) != 0) return;
  if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid()) return;
  const fs::path lease_path = folder / kLeaseName;
  if (const time_t changed = status.st_mtime; lstat(lease_path.c_str(), &status) != 0) {
    if (is_abandoned("", storage_now - changed)) rmdir(folder.c_str());
    return;
  }
  if (!S_ISREG(status.st_mode) || status.st_size > kLargestLeaseBytes) return;
  std::ifstream file(lease_path);
  std::string lease(status.st_size, '\0');
  // Opening the file refreshes what an NFS client has cached of its times.
  if (!file.read(lease.data(), status.st_size) || lstat(lease_path.c_str(), &status) != 0) return;
  file.close();
  const int64_t age_seconds = storage_now - status.st_mtime;
  if (is_abandoned(lease, age_seconds) || has_lost_its_lock(lease, lease_path)) {
    remove_scratch(folder);
  } else {
    silent.note(folder.filename(), age_seconds);
  }
}

/// `own` was just created, so its time is the present by the storage's clock.
void remove_abandoned_beside(const fs::path& own, const Warn& warn) {
  struct stat status {};
  if (stat(own.c_str(), &status) != 0) return;
  SilentScratch silent;
  std::error_code error;
  for (fs::directory_iterator entry(own.parent_path(), error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path() != own && is_scratch_name(entry->path().filename().native())) {
      remove_if_abandoned(entry->path(), status.st_mtime, silent);
    }
  }
  silent.tell(own.parent_path(), warn);
}

int create_private(const fs::path& path) {
  return open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
}

}  // namespace

ScratchFolder::ScratchFolder(const fs::path& parent, const Warn& warn) {
  // Another run that created the folders may remove them just as this one arrives.
  int error = ENOENT;
  for (int attempt = 0; attempt < 4 && error == ENOENT; ++attempt) {
    error = create_folders(fs::absolute(parent));
  }
  if (error == 0) {
    remove_abandoned_beside(folder_, warn);
    error = create_files();
  }
  if (error != 0) {
    remove();
    throw UserError("cannot offload to {}: {}. Give --offload a folder that you can write to.",
                    parent.string(), system_message(error));
  }
  // With no time given, a file server stamps the file by its own clock.
  renewal_.emplace(
      [lease = folder_ / kLeaseName] { utimensat(AT_FDCWD, lease.c_str(), nullptr, 0); });
}

ScratchFolder::~ScratchFolder() {
  renewal_.reset();
  remove();
}

int ScratchFolder::create_folders(const fs::path& parent) {
  const fs::path whole = parent.has_filename() ? parent : parent.parent_path();
  fs::path partial;
  for (const fs::path& part : whole) {
    partial /= part;
    if (access(partial.c_str(), F_OK) == 0) continue;
    if (mkdir(partial.c_str(), partial == whole ? 0700 : 0777) == 0) {
      created_.push_back(partial);
    } else if (errno != EEXIST) {
      return errno;
    }
  }
  const fs::path folder = whole / new_scratch_name();
  if (mkdir(folder.c_str(), 0700) != 0) return errno;
  folder_ = folder;
  return 0;
}

int ScratchFolder::create_files() {
  const int descriptor = create_private(folder_ / kLeaseName);
  if (descriptor < 0) return errno;
  lock_descriptor_ = lock_on_own_disk(folder_ / kLeaseName);
  const std::string lease = own_lease().append(lock_descriptor_ >= 0 ? kLockedLine : "");
  int write_error = 0;
  for (std::string_view rest = lease; !rest.empty() && write_error == 0;) {
    const ssize_t written = write(descriptor, rest.data(), rest.size());
    if (written > 0) {
      rest.remove_prefix(written);
    } else if (written == 0 || errno != EINTR) {
      write_error = written == 0 ? ENOSPC : errno;
    }
  }
  if (close(descriptor) != 0) return errno;
  if (write_error != 0) return write_error;
  chunks_descriptor_ = create_private(folder_ / kChunksName);
  return chunks_descriptor_ < 0 ? errno : 0;
}

void ScratchFolder::remove() {
  if (chunks_descriptor_ >= 0) close(chunks_descriptor_);
  if (!folder_.empty()) remove_scratch(folder_);
  if (lock_descriptor_ >= 0) close(lock_descriptor_);
  for (auto folder = created_.rbegin(); folder != created_.rend(); ++folder) rmdir(folder->c_str());
}

}  // namespace tiercel
