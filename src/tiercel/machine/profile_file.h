#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tiercel/core/machine_cache.h"

namespace tiercel {

/// What is known of one kind of machine, shared by all its processes: lists of numbers by name.
/// A file that is damaged counts as empty.
class ProfileFile {
 public:
  using Numbers = std::vector<double>;
  using Entries = std::map<std::string, Numbers>;

  /// `machine` names all that the numbers depend on. An empty `folder` keeps nothing.
  ProfileFile(const std::filesystem::path& folder, const std::string& machine);

  /// As they were when the file was last read or written here. All are finite and not negative.
  const Entries& entries() const { return entries_; }
  std::optional<Numbers> find(const std::string& key, size_t count) const;

  /// Reads the file again, lets `change` edit its entries while other processes wait, and replaces
  /// it. Returns whether that worked.
  bool update(const std::function<void(Entries&)>& change);

 private:
  MachineCacheFile file_;
  std::string machine_;
  Entries entries_;
};

}  // namespace tiercel
