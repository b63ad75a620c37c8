#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "tiercel/store/lease.h"

namespace tiercel {

/// This run's private, leased folder inside an offload folder, with one empty file for its chunks.
class ScratchFolder {
 public:
  /// Creates `parent` if need be, and removes what dead runs left in it. Throws a UserError.
  ScratchFolder(const std::filesystem::path& parent, const Warn& warn);
  /// Removes the scratch, and the folders that were created for it if they are empty.
  ~ScratchFolder();

  int chunks_descriptor() const { return chunks_descriptor_; }

 private:
  /// These give an `errno` value, or 0.
  int create_folders(const std::filesystem::path& parent);
  int create_files();
  void remove();

  std::vector<std::filesystem::path> created_;  ///< Outermost first.
  std::filesystem::path folder_;
  int chunks_descriptor_ = -1;
  int lock_descriptor_ = -1;
  std::optional<LeaseRenewal> renewal_;
};

}  // namespace tiercel
