#pragma once

#include <filesystem>
#include <optional>

#include "tiercel/core/file.h"
#include "tiercel/output/output_claim.h"

namespace tiercel {

/// Where `out` lies on this rank's host. In the days of a run the folder may be deleted or renamed,
/// and its file system may go away and come back.
class OutputSite {
 public:
  OutputSite(std::filesystem::path out, OutputClaim& claim);

  const std::filesystem::path& path() const { return out_; }

  /// Comes before any writing. It makes and claims the folder again if that alone is gone, and
  /// throws if more is: what it wrote then could fill the disk beneath a mount point.
  void restore();
  /// Lets `restore` make the folders around `out` too, as long as their file system is mounted.
  void allow_new_parents() { makes_parents_ = true; }
  /// While this holds, a record in the folder means that another run has finished there.
  void expect_no_record(bool expects) { expects_no_record_ = expects; }

  /// Holds a little room on the disk, so that a model whose own is reserved can be put in place
  /// even when the disk is full.
  void keep_spare_room(int64_t bytes);
  void free_spare_room() { spare_room_.reset(); }

 private:
  void make_again() const;

  std::filesystem::path out_;
  OutputClaim& claim_;
  std::filesystem::path real_path_;    ///< Without links.
  std::filesystem::path mount_point_;  ///< Empty on the root file system.
  bool makes_parents_;
  bool expects_no_record_ = false;
  std::optional<File> spare_room_;
};

}  // namespace tiercel
