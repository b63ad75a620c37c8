#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <string_view>
#include <vector>

// No system call replaces several files at once. So a journal in the staging folder first records
// that the new files are whole, and whoever finds it can make the moves that are left.

namespace tiercel {

inline constexpr std::string_view kStagingName = ".tiercel-partial";

/// What a save does to its folder, besides moving every staged file there.
struct Replacement {
  /// The files without which the folder does not load. They leave first, in this order, and those
  /// that are staged arrive last, in the reverse order.
  std::vector<std::string> keys;
  std::set<std::string> removed;  ///< Unless they are staged.
  bool in_place = false;          ///< Whether the new model was made from the one that it replaces.
};

/// Records the save of the synced files in `target`'s staging folder, and carries it out. After a
/// RunError or a kill, `target` either is as it was or has a recorded save.
void commit_staged_files(const std::filesystem::path& target, const Replacement& replacement);

bool has_recorded_save(const std::filesystem::path& folder);

enum class FinishedSave : uint8_t { none, elsewhere, in_place };

/// Carries out a recorded save whose process is gone, and waits a little for one that is alive.
/// Throws a UserError if the save stays unfinished.
FinishedSave finish_recorded_save(const std::filesystem::path& folder);

}  // namespace tiercel
