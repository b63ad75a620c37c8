#include "tiercel/core/ram_disk.h"

#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "tiercel/core/machine_cache.h"

namespace tiercel {
namespace {

std::filesystem::path nearest_existing(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::path found = absolute(path.empty() ? "." : path, error);
  while (!exists(found, error) && found.has_relative_path()) found = found.parent_path();
  return found;
}

}  // namespace

bool is_in_ram(const std::filesystem::path& path) {
  struct statfs volume {};
  return statfs(nearest_existing(path).c_str(), &volume) == 0 &&
         (volume.f_type == TMPFS_MAGIC || volume.f_type == RAMFS_MAGIC);
}

std::filesystem::path folder_on_disk(const std::filesystem::path& wanted) {
  if (!is_in_ram(wanted)) return wanted;
  std::error_code none;
  const std::filesystem::path cache = cache_folder();
  for (const auto& folder :
       {cache.empty() ? cache : cache / "scratch", std::filesystem::path("/var/tmp"),
        std::filesystem::temp_directory_path(none)}) {
    if (folder.empty() || is_in_ram(folder)) continue;
    // The final slash keeps a comma in the folder's name from being read as an option.
    if (access(nearest_existing(folder).c_str(), W_OK) == 0) return folder / "";
  }
  return wanted;
}

}  // namespace tiercel
