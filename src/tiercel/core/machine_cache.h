#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace tiercel {

/// Where Tiercel keeps what it has measured: $TIERCEL_CACHE, or tiercel in the user's cache
/// folder. It may not exist yet, and is empty for a user with no home.
std::filesystem::path cache_folder();

struct CacheKind {
  std::string_view name;
  int version = 1;  ///< Raise it whenever the content comes to mean something else.
  std::string_view extension;
  /// Without a lock, one process may undo another's change. If that cannot be allowed, a file
  /// system that has no locks keeps nothing.
  bool needs_lock = false;
};

inline constexpr CacheKind kProfileCache{"profile", 2, "json"};
inline constexpr CacheKind kMatmulCache{"matmul", 1, "txt", true};
inline constexpr CacheKind kDeviceCheckCache{"checked", 1, "txt"};

/// A file of what is known of one kind of machine, named `KIND-vVERSION-HASH.EXTENSION`. Processes
/// on many hosts may share it. Trouble with it is no error, since all can be measured anew.
class MachineCacheFile {
 public:
  /// Takes the file's text. Gives the new text, or nothing to leave the file as it is.
  using Change = std::function<std::optional<std::string>(const std::string& text)>;

  /// `machine` names all that the content depends on. An empty `folder` keeps nothing.
  MachineCacheFile(const std::filesystem::path& folder, const CacheKind& kind,
                   std::string_view machine);

  /// Empty if the file is missing or cannot be read. It never waits, nor sees half a change.
  std::string read() const;
  /// Calls `change` while other writers wait, and replaces the file. Returns whether it did.
  bool update(const Change& change) const;

 private:
  std::filesystem::path path_;
  bool needs_lock_;
};

}  // namespace tiercel
