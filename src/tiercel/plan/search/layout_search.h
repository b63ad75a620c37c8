#pragma once

#include <functional>
#include <vector>

#include "tiercel/passes/paper_job.h"
#include "tiercel/plan/search/planner.h"

namespace tiercel {

/// Timings are noisy, so a usual choice stays unless another is faster by this factor.
inline constexpr double kClearWin = 1.03;

struct CostedGrid {
  GridShape shape{};
  double seconds = 0;
  bool experts_in_place = false;
};

struct GridLimits {
  int64_t most_on_x = 1;
  int64_t most_on_y = 1;
  int64_t batch_rows = 1;
};

std::vector<GridShape> possible_grids(int ranks, const GridLimits& limits);
/// Every grid of `shape`'s ranks that its model and batch allow.
std::vector<GridShape> possible_grids(const JobShape& shape);

/// The grids that a search has sketched, the one to take first and the others by their time. It
/// tries all if they are few, and otherwise moves ranks between axes while that pays.
std::vector<CostedGrid> search_grids(const std::vector<GridShape>& possible, const GridShape& usual,
                                     int ranks_per_host,
                                     const std::function<double(const GridShape&)>& seconds_on);
/// Those of the possible grids on which it may pay to keep experts in place.
std::vector<GridShape> grids_for_experts_in_place(const JobShape& shape, int ranks_per_host);
/// That search for the decoder, with its experts gathered and in place unless that is pinned.
/// `shape`'s own grid is the usual one, and is among them with its own layout.
std::vector<CostedGrid> rank_grids(const JobShape& shape, const Arenas& arenas,
                                   const Machine& machine, const Pins& pins = {});
/// Whether experts in place clearly win on `shape`'s own grid.
bool is_faster_in_place(JobShape shape, const Arenas& arenas, const Machine& machine,
                        const Pins& pins);

/// The other sizes of a tile that are worth trying, in values: the smallest first.
std::vector<int64_t> other_tile_sizes(const JobShape& shape);
int64_t fastest_tile_size(const JobShape& shape, const Arenas& arenas, const Machine& machine);

}  // namespace tiercel
