#pragma once

#include <optional>
#include <vector>

#include "tiercel/passes/paper_job.h"
#include "tiercel/passes/run_ports.h"
#include "tiercel/plan/search/search.h"

namespace tiercel {

struct Plan {
  Recipe recipe;
  RunSchedules schedules;
  double step_seconds = 0;
  Setting setting{};  ///< What the recipe and the windows come from.
  Windows windows;
};

/// Beyond so many tokens at once, matmuls gain nothing.
int64_t micro_batch_tokens(const JobShape& shape);

/// The rows of a group where nothing speaks for more or fewer. Every budget has room for their
/// schedule.
inline constexpr int64_t kUsualGroupRows = 8;

/// Chooses a recipe and a placement for one rank. The ranks of a job make their planners together,
/// and arrive at the same recipe.
class Planner {
 public:
  Planner(const TrainingJob& job, const Pins& pins, RunPorts& ports, Communicator& ranks);

  /// A bound on the memory that planning and the schedules take, known without making them. It
  /// does for the usual group, and so does not grow with the batch.
  int64_t bookkeeping_bytes() const { return bookkeeping_bytes_; }
  /// What a larger group takes beyond that. It comes out of the host's arena, and may be half of
  /// it.
  int64_t extra_bookkeeping_bytes(const Batching& batching) const;
  Arenas room_for(const Batching& batching, const Arenas& arenas) const {
    return {arenas.host_bytes - extra_bookkeeping_bytes(batching), arenas.device_bytes};
  }
  /// The smallest arenas in which the job can run on this rank.
  int64_t smallest_device_bytes() const;
  int64_t smallest_host_bytes(int64_t device_bytes) const;
  /// As in RecipePlacer.
  Arenas smallest_arenas() const;

  /// The sizes that are open.
  Range micro_batch_rows() const { return {pins_.micro_batch_rows.value_or(1), most_rows_ + 1}; }
  /// With the pinned group, or else one of kUsualGroupRows.
  Batching usual_batching(int64_t micro_batch_rows) const;
  /// With the group that the step then really has, which is no larger.
  Batching effective(const Batching& batching) const;
  /// The layers of a miniature that is quick to plan.
  int64_t layers_in_miniature(const Batching& batching) const;

  // All ranks call the next five, with arenas that are at least the smallest.

  /// The usual one for the largest micro-batch that leaves room in the arenas. It is known without
  /// any timing.
  Batching batching_by_size(const Arenas& arenas) const;
  /// Whether the arenas are several times what the largest operation needs.
  bool is_roomy(int64_t micro_batch_rows, const Arenas& arenas) const;
  bool fits(const Batching& batching, const Arenas& arenas) const;
  /// Whether anything of a step has to leave the fastest tier.
  bool spills(const Batching& batching, const Arenas& arenas) const;
  /// The fastest plan found. With no `effort`, it is the one that suits a job that does not spill.
  Plan plan(const Batching& batching, const Arenas& arenas, const Machine& machine,
            const std::optional<Effort>& effort) const;

  Communicator& ranks() const { return ranks_; }
  const TrainingJob& job() const { return job_; }
  const Pins& pins() const { return pins_; }
  /// The programs of any recipe, placed as the caller likes.
  RunPrograms programs(const Recipe& recipe) const;

 private:
  void write_load_and_save(const TrainingJob& job) const;
  RunPrograms leanest_programs(const Batching& batching) const;
  int64_t operations_in_step(int64_t micro_batches) const;
  int64_t operations_in_group(const Batching& batching) const;
  int64_t bookkeeping_bytes_of(const Batching& batching) const;
  void bound_micro_batch();
  /// Whether the arenas are `times` the smallest for `programs` on all ranks.
  bool has_room(RunPrograms programs, int64_t times, const Arenas& arenas) const;
  /// Where a search starts: at what suits a miniature, if the job is large.
  Setting first_setting(const SearchSpace& space, const Arenas& arenas, const Machine& machine,
                        const Effort& effort) const;
  /// Nothing if the setting does not fit on some rank.
  std::optional<Plan> plan_with(const SearchSpace& space, const Setting& setting,
                                const Arenas& arenas, const Machine& machine) const;

  TrainingJob job_;
  Pins pins_;
  RunPorts& ports_;
  Communicator& ranks_;
  /// The next two serve every recipe that has this state.
  mutable const ShardedState* loaded_state_ = nullptr;
  mutable std::shared_ptr<const Program> load_;
  mutable std::shared_ptr<const Program> save_;
  int64_t fewest_rows_ = 1;  ///< In a micro-batch of the usual group.
  int64_t most_rows_ = 1;
  int64_t operations_with_two_ = 0;  ///< In a group of two micro-batches.
  int64_t operations_for_each_ = 0;
  int64_t operations_outside_steps_ = 0;
  int64_t bookkeeping_bytes_ = 0;
};

}  // namespace tiercel
