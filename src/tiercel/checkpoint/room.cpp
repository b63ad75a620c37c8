#include "tiercel/checkpoint/room.h"

#include <sys/stat.h>

#include <algorithm>
#include <optional>

#include "tiercel/core/error.h"
#include "tiercel/core/units.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

std::optional<dev_t> volume_of(const fs::path& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return std::nullopt;
  return status.st_dev;
}

/// Scratch files grow as they are used, so they have taken nothing yet.
double scratch_bytes_on(const fs::path& place, const RunPlan& plan) {
  double share = 0;
  for (const PlannedPath& path : plan.paths) {
    if (volume_of(path.name) == volume_of(place)) share += path.share;
  }
  int64_t bytes = 0;
  for (const StatePlacement& state : plan.placement) bytes += state.storage_bytes;
  return share * static_cast<double>(bytes);
}

}  // namespace

void require_room(const CheckpointFolder& folder, const RoomNeeds& needs, const RunPlan& plan,
                  Observer& observer) {
  std::error_code unknown;
  const fs::path place =
      exists(folder.root(), unknown) ? folder.root() : folder.root().parent_path();
  const fs::space_info space = fs::space(place, unknown);
  if (unknown || space.capacity == 0) return;

  // The oldest goes only once the newest is whole.
  const int64_t at_once =
      std::max(needs.inherited + 1, std::min(needs.keep + 1, needs.inherited + needs.saves));
  const double room = static_cast<double>(space.available) +
                      static_cast<double>(folder.used_bytes()) -
                      needs.share_of_ranks * scratch_bytes_on(place, plan);
  if (static_cast<double>(at_once) * static_cast<double>(needs.checkpoint_bytes) <= room) return;
  const std::string problem = fmt::format(
      "{} has room for {} of checkpoints beside the model and the scratch, and needs it for {} of "
      "{}",
      place.string(), format_bytes(static_cast<int64_t>(std::max(room, 0.0))), at_once,
      format_bytes(needs.checkpoint_bytes));
  if (needs.saves == 0) return observer.warning(problem + " if this run is stopped early.");
  throw UserError(
      "{}. Free some space, choose another --out, lower --keep-checkpoints, or go without by "
      "--save-every 0.",
      problem);
}

}  // namespace tiercel
