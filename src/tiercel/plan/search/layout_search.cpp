#include "tiercel/plan/search/layout_search.h"

#include <algorithm>
#include <limits>
#include <set>
#include <utility>

#include "tiercel/model/bounds.h"
#include "tiercel/plan/search/estimate.h"
#include "tiercel/plan/search/step_sketch.h"

namespace tiercel {
namespace {

constexpr size_t kFewGrids = 60;
/// The search ends when so many of the best grids have no neighbour left to try.
constexpr size_t kBeam = 3;
constexpr int kFarthestMove = 4;
constexpr int kMostIdleSizes = 2;
constexpr double kMostPooledShare = 0.5;

/// Whether `to` is `from` with a few ranks' worth of one axis moved to another.
bool is_neighbour(const GridShape& from, const GridShape& to) {
  int changed = 0;
  int factor = 0;
  for (size_t axis = 0; axis < from.size(); ++axis) {
    changed += from[axis] != to[axis] ? 1 : 0;
    if (to[axis] > from[axis] && to[axis] % from[axis] == 0) factor = to[axis] / from[axis];
  }
  bool prime = factor > 1;
  for (int divisor = 2; divisor * divisor <= factor; ++divisor) prime &= factor % divisor != 0;
  return changed == 2 && (prime || factor == kFarthestMove);
}

/// Whether its tiles are already a compromise between the number of operations and memory.
bool has_grown_tiles(const ModelConfig& model) {
  return tile_values_for_experts(model) >= tile_values_of(model);
}

/// An operation cannot spill its own operands, so the pooled rows must leave room on a device.
bool has_room_to_pool(const JobShape& shape, const Arenas& arenas, const Pins& pins) {
  const int64_t room = shape.has_device ? arenas.device_bytes : arenas.host_bytes;
  return pooled_rows_bytes(shape, pins.micro_batch_rows.value_or(1)) <=
         kMostPooledShare * static_cast<double>(room);
}

std::vector<CostedGrid> rank_gathered(JobShape shape, const Arenas& arenas, const Machine& machine,
                                      const Pins& pins) {
  const GridShape own = shape.grid.shape;
  std::vector<GridShape> grids = possible_grids(shape);
  // The job's own may leave some ranks without rows.
  if (std::ranges::count(grids, own) == 0) grids.push_back(own);
  shape.model.experts_in_place = false;
  return search_grids(grids, own, machine.network.ranks_per_host, [&](const GridShape& grid) {
    shape.grid = {grid};
    return sketch_seconds(shape, arenas, machine, pins);
  });
}

/// The fastest first. The tokens' traffic grows with Z and X, so Z grows until that has twice
/// gained nothing, and X until it has once.
std::vector<CostedGrid> rank_in_place(JobShape shape, const Arenas& arenas, const Machine& machine,
                                      const Pins& pins) {
  std::vector<CostedGrid> ranking;
  const auto seconds_on = [&](const GridShape& grid) {
    const auto known = std::ranges::find(ranking, grid, &CostedGrid::shape);
    if (known != ranking.end()) return known->seconds;
    shape.grid = {grid};
    ranking.push_back({grid, sketch_seconds(shape, arenas, machine, pins), true});
    return ranking.back().seconds;
  };
  std::vector<GridShape> grids = grids_for_experts_in_place(shape, machine.network.ranks_per_host);
  std::ranges::sort(grids);
  if (std::exchange(shape.model.experts_in_place, true)) seconds_on(shape.grid.shape);
  const auto least_with = [&](int x) {
    double least = std::numeric_limits<double>::infinity();
    int idle = 0;
    for (const GridShape& grid : grids) {
      shape.grid = {grid};
      if (grid[0] != x || idle == kMostIdleSizes || !has_room_to_pool(shape, arenas, pins))
        continue;
      const double seconds = seconds_on(grid);
      idle = seconds < least ? 0 : idle + 1;
      least = std::min(least, seconds);
    }
    return least;
  };
  std::set<int> sizes_of_x;
  for (const GridShape& grid : grids) sizes_of_x.insert(grid[0]);
  double least = std::numeric_limits<double>::infinity();
  for (const int x : sizes_of_x) {
    const double seconds = least_with(x);
    if (seconds > least) break;
    least = seconds;
  }
  std::ranges::stable_sort(ranking, {}, &CostedGrid::seconds);
  return ranking;
}

}  // namespace

std::vector<GridShape> possible_grids(int ranks, const GridLimits& limits) {
  std::vector<int> divisors;
  for (int size = 1; size <= ranks; ++size) {
    if (ranks % size == 0) divisors.push_back(size);
  }
  std::vector<GridShape> grids;
  for (const int x : divisors) {
    for (const int y : divisors) {
      const int replicas = ranks / x / y;
      if (ranks / x % y != 0 || replicas > limits.batch_rows) continue;
      if (x > limits.most_on_x || y > limits.most_on_y) continue;
      for (const int d : divisors) {
        if (replicas % d == 0) grids.push_back({x, y, replicas / d, d});
      }
    }
  }
  return grids;
}

std::vector<GridShape> possible_grids(const JobShape& shape) {
  return possible_grids(shape.grid.ranks(), {most_parts(shape.model, Axis::x),
                                             most_parts(shape.model, Axis::y), shape.batch_rows});
}

std::vector<CostedGrid> search_grids(const std::vector<GridShape>& possible, const GridShape& usual,
                                     int ranks_per_host,
                                     const std::function<double(const GridShape&)>& seconds_on) {
  std::vector<CostedGrid> ranking;
  const auto try_where = [&](auto wanted) {
    for (const GridShape& grid : possible) {
      if (!wanted(grid) || std::ranges::count(ranking, grid, &CostedGrid::shape) > 0) continue;
      ranking.push_back({grid, seconds_on(grid)});
    }
    std::ranges::stable_sort(ranking, {}, &CostedGrid::seconds);
  };
  // The valleys lie where the layers are split over a host or not at all, and the batch by one
  // axis.
  try_where([&](const GridShape& grid) {
    const auto [x, y, z, d] = grid;
    return possible.size() <= kFewGrids || grid == usual ||
           ((x * y == 1 || x * y == ranks_per_host) && (z == 1 || d == 1));
  });
  std::set<GridShape> explored;
  for (size_t place = 0; place < std::min(kBeam, ranking.size());) {
    const GridShape centre = ranking[place++].shape;
    if (!explored.insert(centre).second) continue;
    try_where([&](const GridShape& grid) { return is_neighbour(centre, grid); });
    place = 0;
  }
  const double usual_seconds = std::ranges::find(ranking, usual, &CostedGrid::shape)->seconds;
  if (usual_seconds <= kClearWin * ranking.front().seconds) {
    std::ranges::stable_partition(ranking,
                                  [&](const CostedGrid& grid) { return grid.shape == usual; });
  }
  return ranking;
}

std::vector<GridShape> grids_for_experts_in_place(const JobShape& shape, int ranks_per_host) {
  const int64_t experts = experts_in_a_layer(shape.model);
  if (experts == 0) return {};
  std::vector<GridShape> grids = possible_grids(shape);
  // Sums over Y would move the whole room for pooled rows, and X beyond a host adds to the traffic.
  std::erase_if(grids, [&](const GridShape& grid) {
    const auto [x, y, z, d] = grid;
    return z == 1 || experts % z != 0 || y > 1 || x > ranks_per_host;
  });
  return grids;
}

std::vector<CostedGrid> rank_grids(const JobShape& shape, const Arenas& arenas,
                                   const Machine& machine, const Pins& pins) {
  JobShape fixed = shape;
  fixed.model.tile_values = tile_values_of(shape.model);
  if (pins.experts_in_place == true) return rank_in_place(fixed, arenas, machine, pins);
  std::vector<CostedGrid> ranking = rank_gathered(fixed, arenas, machine, pins);
  if (pins.experts_in_place == false) return ranking;
  for (const CostedGrid& grid : rank_in_place(fixed, arenas, machine, pins)) {
    const auto is_slower = [&](const CostedGrid& other) {
      return other.seconds > (other.experts_in_place ? 1 : kClearWin) * grid.seconds;
    };
    ranking.insert(std::ranges::find_if(ranking, is_slower), grid);
  }
  return ranking;
}

bool is_faster_in_place(JobShape shape, const Arenas& arenas, const Machine& machine,
                        const Pins& pins) {
  const auto grids = grids_for_experts_in_place(shape, shape.grid.ranks());
  if (std::ranges::count(grids, shape.grid.shape) == 0 || !has_room_to_pool(shape, arenas, pins)) {
    return false;
  }
  const auto seconds = [&](bool in_place) {
    shape.model.experts_in_place = in_place;
    return sketch_seconds(shape, arenas, machine, pins);
  };
  return kClearWin * seconds(true) < seconds(false);
}

std::vector<int64_t> other_tile_sizes(const JobShape& shape) {
  if (has_grown_tiles(shape.model)) return {};
  const int64_t usual = tile_values_of(shape.model);
  return {ceil_div(usual, 4), 4 * usual};
}

int64_t fastest_tile_size(const JobShape& shape, const Arenas& arenas, const Machine& machine) {
  const std::vector<int64_t> others = other_tile_sizes(shape);
  if (others.empty()) return tile_values_of(shape.model);
  const auto alone = make_single_process();
  EstimateOptions options{.effort = {}};
  const Found usual = estimate(shape, {}, arenas, machine, options, *alone);
  options.start = usual.setting;
  int64_t best = tile_values_of(shape.model);
  double to_beat = usual.cost.weighted_seconds / kClearWin;
  for (const int64_t values : others) {
    JobShape changed = shape;
    changed.model.tile_values = values;
    const Found found = estimate(changed, {}, arenas, machine, options, *alone);
    if (found.cost.weighted_seconds >= to_beat) continue;
    best = values;
    to_beat = found.cost.weighted_seconds;
  }
  return best;
}

}  // namespace tiercel
