#include "tiercel/engine/training_memory.h"

#include <algorithm>
#include <set>
#include <utility>

#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/checkpoint/state_writer.h"
#include "tiercel/engine/run/rank_trainer.h"
#include "tiercel/job/run_defaults.h"
#include "tiercel/plan/budgeted_plan.h"
#include "tiercel/plan/planner_inputs.h"
#include "tiercel/plan/search/layout_search.h"

namespace tiercel {
namespace {

/// More ranks have too many grids to try, and take the usual one.
constexpr int kMostRanksOfAnyGrid = 16;

/// Held-out data with more rows than any pass takes.
class EndlessRows final : public Batches {
 public:
  int64_t steps() const override { return int64_t{1} << 40; }
  TokenCounts count(int64_t /*step*/) const override { return {}; }
  void fill(int64_t /*step*/, Range /*rows*/, const RowBuffers& /*buffers*/) const override {}
  uint64_t fingerprint() const override { return 0; }
};

/// The grids that the planner may take, each with whether its experts stay in place.
std::set<std::pair<GridShape, bool>> open_layouts(const TrainOptions& options,
                                                  const Settings& settings) {
  const JobShape shape = shape_of(settings, false);
  const int ranks = shape.grid.ranks();
  const bool tries_all = !options.grid && ranks <= kMostRanksOfAnyGrid;
  std::set<std::pair<GridShape, bool>> layouts{{settings.grid, settings.model.experts_in_place}};
  if (tries_all && options.experts != ExpertLayout::in_place) {
    for (const GridShape& grid : possible_grids(shape)) layouts.emplace(grid, false);
  }
  if (options.experts == ExpertLayout::gathered) return layouts;
  for (const GridShape& grid : grids_for_experts_in_place(shape, ranks)) {
    if (tries_all || (options.grid && grid == settings.grid)) layouts.emplace(grid, true);
  }
  return layouts;
}

}  // namespace

LeastMemory least_for_training(const TrainOptions& given, const JobOutline& outline) {
  TrainOptions options = given;
  options.seq_len = outlined_row_length(given.model, given.rows(), outline, given.eval_tokens);
  if (options.tokens.empty() && !options.batch_size) {
    const int64_t length = options.seq_len.value();
    options.batch_size = default_batch_rows(
        {.examples = outline.examples, .tokens = outline.examples * length}, length);
  }
  Settings settings = resolve_settings(options, outline.ranks);
  std::optional<int64_t> steps = options.steps;
  if (!options.tokens.empty()) steps = size_up_data(options, settings);
  const auto cpu = make_cpu_backend({1});
  const auto store = open_chunk_store({});
  const auto alone = make_single_process();
  const EndlessRows held_out;
  // Until the data is tokenized, any of it may turn out to be held out.
  const bool evaluates =
      options.tokens.empty() || !options.eval_tokens.empty() || settings.batches.holdout > 0;
  LeastMemory least;
  for (const auto& [grid, in_place] : open_layouts(options, settings)) {
    settings.grid = grid;
    settings.model.experts_in_place = in_place;
    const RankTrainer trainer(settings, {*cpu, nullptr, *store, *alone}, pins_of(options),
                              evaluates ? &held_out : nullptr);
    require_room_to_plan(*alone, options.memory_bytes, trainer.planner().bookkeeping_bytes());
    MemoryDemand demand = demand_of_training(options, trainer.planner(),
                                             checkpoint_overhead_bytes(trainer.state()), steps);
    // Only the first rank saves the model.
    const int64_t once = model_in_ram(options.weights(), options.output(), settings.model).bytes;
    const int64_t written = (demand.files.written_bytes - once) * outline.host_ranks;
    demand.files.bytes -= once;
    demand.files.written_bytes = 0;
    LeastMemory own =
        least_for(options.device, options.resources(), outline, demand, options.out / "scratch");
    own.bytes += once;
    own.written_bytes = written;
    if (own.bytes > least.bytes) least = std::move(own);
  }
  return least;
}

}  // namespace tiercel
