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

/// With a grid that allows it. What an open one lacks on Z goes to D.
void adopt_experts_in_place(bool grid_is_pinned, Settings& settings) {
  const GridShape grid = with_z_dividing(settings.grid, experts_in_a_layer(settings.model));
  if (grid_is_pinned && grid != settings.grid) return;
  settings.grid = grid;
  settings.model.experts_in_place = true;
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
  // Measuring takes some of the device for good.
  const auto arenas = [&] { return Arenas{kAmpleBytes, device_room(hardware)}; };
  JobShape shape = shape_of(settings, has_device);
  Pins pins = pins_of(options);
  const auto key = [&](std::string_view choice) {
    return fmt::format("{}, grid {} tile {} batching {}x{}: {}", choice,
                       grid_is_open ? "open" : "set", tile_is_open ? "open" : "set",
                       pins.group.value_or(0), pins.micro_batch_rows.value_or(0), shape.key());
  };

  std::optional<CostedGrid> best;
  if (!options.experts && !grids_for_experts_in_place(shape, hardware.job.ranks()).empty()) {
    const auto in_place = profile.settle(key("experts"), [&]() -> Profile::Decision {
      measure_for_layout(settings, hardware, profile);
      const Machine& machine = profile.machine();
      if (grid_is_open) best = rank_grids(shape, arenas(), machine, pins).front();
      return {(best ? best->experts_in_place : is_faster_in_place(shape, arenas(), machine, pins))
                  ? 1
                  : 0};
    });
    pins.experts_in_place = in_place && in_place->front() != 0;
    if (pins.experts_in_place == true) adopt_experts_in_place(options.grid.has_value(), settings);
    shape = shape_of(settings, has_device);
  }
  if (!grid_is_open && !tile_is_open) return;

  const auto decision = profile.settle(key("layout"), [&]() -> Profile::Decision {
    measure_for_layout(settings, hardware, profile);
    const Machine& machine = profile.machine();
    if (grid_is_open) {
      // Another rank's decision, or an earlier one, may have settled the experts otherwise.
      if (!best || best->experts_in_place != shape.model.experts_in_place) {
        best = rank_grids(shape, arenas(), machine, pins).front();
      }
      shape.grid = {best->shape};
    }
    const auto [x, y, z, d] = shape.grid.shape;
    return {
        x, y, z, d,
        tile_is_open ? fastest_tile_size(shape, arenas(), machine) : tile_values_of(shape.model)};
  });
  if (!decision) return;
  const auto [x, y, z, d, tile_values] = *decision;
  const GridShape grid{static_cast<int>(x), static_cast<int>(y), static_cast<int>(z),
                       static_cast<int>(d)};
  if (grid_is_open && std::ranges::count(possible_grids(shape), grid) > 0 &&
      (!shape.model.experts_in_place || experts_in_a_layer(shape.model) % z == 0)) {
    settings.grid = grid;
  }
  if (tile_is_open) settings.model.tile_values = tile_values;
}

}  // namespace tiercel
