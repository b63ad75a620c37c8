#pragma once

#include <filesystem>

namespace tiercel {

/// Whether a file at `path` would lie on tmpfs or ramfs, and so take memory. It need not exist yet.
bool is_in_ram(const std::filesystem::path& path);

/// Where temporary files go in place of `wanted` if that is in RAM: the first of Tiercel's cache,
/// /var/tmp and the system's folder for them that is on a disk. If none is, it is `wanted` itself.
std::filesystem::path folder_on_disk(const std::filesystem::path& wanted);

}  // namespace tiercel
