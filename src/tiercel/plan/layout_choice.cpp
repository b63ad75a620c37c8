#include "tiercel/plan/layout_choice.h"

#include <algorithm>

#include "tiercel/core/machine_cache.h"
#include "tiercel/core/units.h"
#include "tiercel/model/bounds.h"
#include "tiercel/plan/budget/arena_budget.h"
#include "tiercel/plan/planner_inputs.h"
#include "tiercel/plan/search/layout_search.h"

namespace tiercel {
namespace {

/// No budget is divided yet, and this fits in what each leaves unplanned.
constexpr int64_t kScratchBytes = 12 * kMiB;
constexpr int64_t kAmpleBytes = int64_t{1} << 50;

/// About what an arena could take of the device.
int64_t device_room(const Hardware& hardware) {
  if (hardware.device == nullptr) return 0;
  return std::max(kSmallestProbeBytes, hardware.device->free_bytes() / 10 * 9);
}

}  // namespace

Profile open_profile(const Settings& settings, const Hardware& hardware, int threads,
                     std::vector<std::string> paths) {
  return {hardware,
          {cache_folder(), threads, std::move(paths), shape_of(settings, false).is_tiny()}};
}

void measure_for_layout(const Settings& settings, const Hardware& hardware, Profile& profile) {
  if (hardware.device != nullptr) {
    hardware.device->backend().reserve(
        workload_of(settings.model, settings.precision, settings.batches.row_length));
  }
  const Pages scratch(kScratchBytes);
  const ProbeRoom room{scratch.span(), device_room(hardware)};
  profile.measure_processors(settings.precision, room);
  profile.measure_groups(room);
}

void choose_layout(const TrainOptions& options, const Hardware& hardware, Profile& profile,
                   Settings& settings) {
  const bool has_device = hardware.device != nullptr;
  const bool grid_is_open = !options.grid && hardware.job.ranks() > 1;
  // With ample memory on a CPU the tile size hardly matters, and the usual one needs little.
  const bool tile_is_open = !options.chunk_bytes && has_device;
  if (!grid_is_open && !tile_is_open) return;

  JobShape shape = shape_of(settings, has_device);
  const Pins pins = pins_of(options);
  const std::string key =
      fmt::format("layout, grid {} tile {} batching {}x{}: {}", grid_is_open ? "open" : "set",
                  tile_is_open ? "open" : "set", pins.group.value_or(0),
                  pins.micro_batch_rows.value_or(0), shape.key());
  const auto decision = profile.settle(key, [&]() -> Profile::Decision {
    measure_for_layout(settings, hardware, profile);
    const Arenas arenas{kAmpleBytes, device_room(hardware)};
    const Machine& machine = profile.machine();
    if (grid_is_open) shape.grid = {rank_grids(shape, arenas, machine, pins).front().shape};
    const auto [x, y, z, d] = shape.grid.shape;
    return {x, y, z, d,
            tile_is_open ? fastest_tile_size(shape, arenas, machine) : tile_values_of(shape.model)};
  });
  if (!decision) return;
  const auto [x, y, z, d, tile_values] = *decision;
  const GridShape grid{static_cast<int>(x), static_cast<int>(y), static_cast<int>(z),
                       static_cast<int>(d)};
  if (grid_is_open && std::ranges::count(possible_grids(shape), grid) > 0) settings.grid = grid;
  if (tile_is_open) settings.model.tile_values = tile_values;
}

}  // namespace tiercel
