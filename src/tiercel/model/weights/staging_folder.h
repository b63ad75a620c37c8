#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <string_view>

#include "tiercel/model/weights/save_journal.h"

namespace tiercel {

/// A hidden folder inside `target`, in which files are finished before they are renamed into
/// place. It is emptied of what a killed run left, and removed with this object, as is a target
/// that was made for it and is still empty. A save that is recorded there is never given up: it is
/// finished first, or left for the next command.
class StagingFolder {
 public:
  /// Throws a UserError if the target cannot be written, or if a live process is staging there.
  explicit StagingFolder(std::filesystem::path target);
  ~StagingFolder();
  StagingFolder(const StagingFolder&) = delete;
  StagingFolder& operator=(const StagingFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  const std::filesystem::path& target() const { return target_; }

  /// Writes and syncs a file.
  void write(const std::filesystem::path& name, std::string_view text) const;

  /// Has the commit remove a file of the target's.
  void displace(std::string_view name) { displaced_.emplace(name); }
  /// Moves all that is staged over the target's files, as `commit_staged_files` does.
  void commit(Replacement replacement) const;

 private:
  std::filesystem::path target_;
  std::filesystem::path path_;
  std::set<std::string> displaced_;
  bool made_target_ = false;
  int lock_ = -1;
};

}  // namespace tiercel
