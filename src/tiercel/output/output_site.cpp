#include "tiercel/output/output_site.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <tuple>
#include <utility>

#include "tiercel/core/folder.h"
#include "tiercel/output/checkpoint_folder.h"
#include "tiercel/output/failure.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

/// The device's own number says nothing, since a file system may get another with each mount.
bool is_mount_point(const fs::path& folder) {
  struct stat inner {};
  struct stat outer {};
  return stat(folder.c_str(), &inner) == 0 && stat(folder.parent_path().c_str(), &outer) == 0 &&
         inner.st_dev != outer.st_dev;
}

fs::path mount_point_above(fs::path folder) {
  for (; folder.has_relative_path(); folder = folder.parent_path()) {
    if (is_mount_point(folder)) return folder;
  }
  return {};
}

fs::path without_links(const fs::path& folder) {
  const fs::path real = weakly_canonical(absolute(folder));
  return real.has_filename() ? real : real.parent_path();
}

}  // namespace

OutputSite::OutputSite(fs::path out, OutputClaim& claim)
    : out_(std::move(out)),
      claim_(claim),
      real_path_(without_links(out_)),
      mount_point_(mount_point_above(real_path_)),
      // A run without checkpoints has made it only on the first host.
      makes_parents_(!exists(real_path_)) {}

void OutputSite::restore() {
  if (!mount_point_.empty() && !is_mount_point(mount_point_)) {
    throw RunError("cannot write {}: its file system is no longer mounted at {}", out_.string(),
                   mount_point_.string());
  }
  if (!is_directory(out_)) make_again();
  if (expects_no_record_ && exists(out_ / kRecordName)) {
    throw RunError("another run has left its model in {}. Move that folder away.", out_.string());
  }
  claim_.renew();
}

void OutputSite::make_again() const {
  if (!makes_parents_ && !is_directory(real_path_.parent_path())) {
    throw RunError("cannot write {}: the folder {} is gone", out_.string(),
                   real_path_.parent_path().string());
  }
  create_directories(real_path_);
  failure_of([&] { sync_folder(real_path_.parent_path()); });  // It may not be ours to read.
  if (is_directory(out_)) return;
  if (!makes_parents_) {
    throw RunError("{} no longer leads to {}", out_.string(), real_path_.string());
  }
  create_directories(out_);
}

void OutputSite::keep_spare_room(int64_t bytes) {
  // Without it, a full disk is waited for. Having no name, it never outlives the process.
  failure_of([&] {
    spare_room_ = File::create(out_ / ".tiercel-spare");
    fs::remove(spare_room_->path());
    std::ignore = fallocate(spare_room_->descriptor(), 0, 0, bytes);
  });
}

}  // namespace tiercel
