#pragma once

#include <filesystem>
#include <string_view>

namespace tiercel {

/// A hidden folder inside `target`, in which files are finished before they are renamed into
/// place. It is emptied of what a killed run left, and removed with this object, as is a target
/// that was made for it and is still empty.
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

  /// Moves a staged file or folder over the target's.
  void publish(const std::filesystem::path& name) const;

 private:
  std::filesystem::path target_;
  std::filesystem::path path_;
  bool made_target_ = false;
  int lock_ = -1;
};

}  // namespace tiercel
