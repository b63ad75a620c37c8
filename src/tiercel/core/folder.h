#pragma once

#include <filesystem>

namespace tiercel {

/// Returns once the folder's list of names would survive a power cut, or throws a RunError.
void sync_folder(const std::filesystem::path& folder);

/// Makes a folder unless it is there, or throws a RunError. It makes no parent: one that is gone
/// may have lain on another disk.
void make_folder(const std::filesystem::path& folder);

/// Renames a file or a folder, or throws a RunError.
void move_into_place(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace tiercel
