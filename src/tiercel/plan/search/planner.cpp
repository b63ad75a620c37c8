#include "tiercel/plan/search/planner.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "tiercel/comm/agreement.h"
#include "tiercel/machine/simulator.h"
#include "tiercel/plan/search/estimate.h"

namespace tiercel {
namespace {

/// A micro-batch leaves room for weights to stay and transfers to overlap if one operation takes
/// no more than this part of an arena.
constexpr int64_t kArenasPerOperation = 3;
constexpr int64_t kBookkeepingBytesPerOperation = 2048;
/// Past this, more and smaller micro-batches cost more memory than they save.
constexpr int64_t kAmpleBookkeepingBytes = int64_t{32} << 20;
/// A miniature only has to find a good start.
constexpr int64_t kMostMiniatureEffort = 60'000;

}  // namespace

Planner::Planner(const TrainingJob& job, const Pins& pins, RunPorts& ports, Communicator& ranks)
    : job_(job), pins_(pins), ports_(ports), ranks_(ranks) {
  write_load_and_save(job);
  bound_micro_batch();
}

void Planner::write_load_and_save(const TrainingJob& job) const {
  if (std::exchange(loaded_state_, &job.state) == &job.state) return;
  load_ = std::make_shared<Program>(make_load_program(job, ports_.read_shard, ports_.read_moments));
  save_ = std::make_shared<Program>(make_save_program(job, ports_.step, ports_.write_shard));
}

RunPrograms Planner::programs(const Recipe& recipe) const {
  const TrainingJob job = job_.with_state_for(recipe.batching());
  write_load_and_save(job);
  RunPrograms run{load_, std::make_shared<Program>(make_step_program(job, recipe, ports_.step)),
                  save_};
  for (const auto& write : ports_.interludes) {
    run.interludes.push_back(std::make_shared<Program>(write(job, recipe)));
  }
  return run;
}

RunPrograms Planner::leanest_programs(const Batching& batching) const {
  const SearchSpace space(job_, pins_, batching);
  return programs(space.recipe(space.leanest()));
}

int64_t Planner::operations_in_step(int64_t micro_batches) const {
  const Grid& grid = job_.decoder.grid();
  TrainingJob sample = job_;
  sample.batch_rows = micro_batches * grid.size(Axis::z) * grid.size(Axis::d);
  const int64_t layers = std::ssize(job_.decoder.config().layers);
  const Recipe longest{
      .recomputed_layers = layers, .keep_logits = false, .regathered_layers = layers};
  int64_t count = std::ssize(make_step_program(sample, longest, ports_.step).operations());
  for (const auto& write : ports_.interludes)
    count += std::ssize(write(sample, longest).operations());
  return std::ranges::max(from_all_ranks(ranks_, count));
}

int64_t Planner::operations_in_group(const Batching& batching) const {
  // One for each parameter clears the sum of its gradient.
  return operations_with_two_ + std::ssize(job_.decoder.parameters()) +
         operations_for_each_ * (effective(batching).group - 2);
}

int64_t Planner::bookkeeping_bytes_of(const Batching& batching) const {
  // A device is a second tier to plan.
  return (operations_outside_steps_ + operations_in_group(batching)) *
         kBookkeepingBytesPerOperation * (job_.has_device ? 2 : 1);
}

int64_t Planner::extra_bookkeeping_bytes(const Batching& batching) const {
  return std::max<int64_t>(0, bookkeeping_bytes_of(batching) - bookkeeping_bytes_);
}

int64_t Planner::layers_in_miniature(const Batching& batching) const {
  return miniature_layers(std::ssize(job_.decoder.config().layers),
                          operations_in_group(batching) * (job_.has_device ? 2 : 1));
}

Batching Planner::effective(const Batching& batching) const {
  return {batching.micro_batch_rows, job_.largest_layout(batching).micro_batches};
}

Batching Planner::usual_batching(int64_t micro_batch_rows) const {
  return effective(pins_.batching(micro_batch_rows, kUsualGroupRows));
}

void Planner::bound_micro_batch() {
  const int64_t batch_rows = job_.largest_layout({}).rows;
  const int64_t tokens = micro_batch_tokens(job_.has_device);
  most_rows_ =
      pins_.micro_batch_rows.value_or(std::clamp<int64_t>(tokens / job_.row_length, 1, batch_rows));
  fewest_rows_ = pins_.micro_batch_rows.value_or(1);

  operations_with_two_ = operations_in_step(2);
  operations_for_each_ = operations_in_step(3) - operations_with_two_;
  operations_outside_steps_ = std::ranges::max(
      from_all_ranks(ranks_, std::ssize(load_->operations()) + std::ssize(save_->operations())));
  const int64_t least_bytes = bookkeeping_bytes_of(usual_batching(most_rows_));
  for (;; fewest_rows_ = std::min(2 * fewest_rows_, most_rows_)) {
    bookkeeping_bytes_ = bookkeeping_bytes_of(usual_batching(fewest_rows_));
    if (bookkeeping_bytes_ <= std::max(kAmpleBookkeepingBytes, least_bytes)) return;
  }
}

int64_t Planner::smallest_device_bytes() const {
  if (!job_.has_device) return 0;
  return RecipePlacer(leanest_programs(usual_batching(fewest_rows_))).smallest_device_bytes();
}

int64_t Planner::smallest_host_bytes(int64_t device_bytes) const {
  return RecipePlacer(leanest_programs(usual_batching(fewest_rows_)))
      .smallest_host_bytes(device_bytes);
}

bool Planner::has_room(RunPrograms programs, int64_t times, const Arenas& arenas) const {
  const RecipePlacer placer(std::move(programs));
  return !on_any_rank(
      ranks_, times * placer.smallest_device_bytes() > arenas.device_bytes ||
                  times * placer.smallest_host_bytes(arenas.device_bytes) > arenas.host_bytes);
}

bool Planner::is_roomy(int64_t micro_batch_rows, const Arenas& arenas) const {
  // Operations are as large in a layer of each kind as in all.
  PaperJob paper(JobShape::of(job_).with_fewer_layers(2));
  const Planner shallow(paper.job(), pins_, paper.ports(), ranks_);
  return has_room(shallow.leanest_programs(usual_batching(micro_batch_rows)), kArenasPerOperation,
                  arenas);
}

Batching Planner::batching_by_size(const Arenas& arenas) const {
  for (int64_t rows = most_rows_; rows > fewest_rows_; rows /= 2) {
    const Batching usual = usual_batching(rows);
    if (is_roomy(rows, room_for(usual, arenas)) &&
        (ports_.interludes.empty() || fits(usual, arenas))) {
      return usual;
    }
  }
  return usual_batching(fewest_rows_);
}

bool Planner::fits(const Batching& batching, const Arenas& arenas) const {
  if (effective(batching) == usual_batching(fewest_rows_)) return true;
  const int64_t rows = batching.micro_batch_rows;
  if (rows < micro_batch_rows().begin || rows > most_rows_) return false;
  const Arenas room = room_for(batching, arenas);
  if (on_any_rank(ranks_, 2 * room.host_bytes < arenas.host_bytes)) return false;
  return (ports_.interludes.empty() && is_roomy(rows, room)) ||
         has_room(leanest_programs(batching), 1, room);
}

bool Planner::spills(const Batching& batching, const Arenas& arenas) const {
  if (pins_.offloads_state) return true;
  const Arenas room = room_for(batching, arenas);
  const SearchSpace space(job_, pins_, batching);
  RunPrograms fastest = programs(space.recipe(space.fastest()));
  return on_any_rank(
      ranks_, held_bytes(*fastest.step) > (job_.has_device ? room.device_bytes : room.host_bytes) ||
                  !RecipePlacer(std::move(fastest)).stays_resident(room));
}

Found Planner::search_settings(const SearchSpace& space, const Arenas& arenas,
                               const Machine& machine, const Effort& effort) const {
  Setting start = space.prefetching();
  const Batching batching = space.recipe(start).batching();
  if (const int64_t layers = layers_in_miniature(batching);
      layers < std::ssize(job_.decoder.config().layers)) {
    start = space.nearest(
        estimate(JobShape::of(job_), pins_.pinned_to(batching), arenas, machine,
                 {.layers = layers, .effort = {std::min(effort.descending, kMostMiniatureEffort)}},
                 ranks_)
            .setting);
  }
  const auto cost = [&](const RecipePlacer& placer, const Setting& setting) {
    return step_cost(placer, arenas, SearchSpace::windows(setting, arenas), machine);
  };
  return search({space, std::bind_front(&Planner::programs, this), cost, machine, ranks_}, start,
                effort);
}

Plan Planner::plan(const Batching& batching, const Arenas& arenas, const Machine& machine,
                   const std::optional<Effort>& effort) const {
  const Arenas room = room_for(batching, arenas);
  const SearchSpace space(job_, pins_, effective(batching));
  Plan plan{.setting = space.fastest()};
  if (effort) {
    const Found found = search_settings(space, room, machine, *effort);
    TIERCEL_ASSERT(std::isfinite(found.cost.weighted_seconds));
    plan.setting = found.setting;
  }
  plan.recipe = space.recipe(plan.setting);
  plan.windows = SearchSpace::windows(plan.setting, room);
  plan.schedules = RecipePlacer(programs(plan.recipe)).schedules(room, plan.windows);
  plan.step_seconds =
      std::ranges::max(from_all_ranks(ranks_, simulate(plan.schedules.step, machine).seconds));
  return plan;
}

}  // namespace tiercel
