#include "tiercel/plan/search/planner.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "tiercel/comm/agreement.h"
#include "tiercel/machine/simulator.h"
#include "tiercel/model/tensors.h"
#include "tiercel/passes/census_program.h"
#include "tiercel/passes/score_program.h"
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
constexpr int64_t kLongStepOperations = 100'000;  ///< Over both tiers.
constexpr int64_t kTokensOnHost = 2048;
constexpr int64_t kTokensOnDevice = 16384;
/// An expert gets a small part of a micro-batch, and wants about so many tokens.
constexpr int64_t kExpertTokensOnHost = 512;
constexpr int64_t kExpertTokensOnDevice = 1024;
constexpr int64_t kMostTokensAtOnce = 32768;
constexpr int64_t kMostShrinkingForPools = 4;

}  // namespace

int64_t micro_batch_tokens(const JobShape& shape) {
  const int64_t for_dense = shape.has_device ? kTokensOnDevice : kTokensOnHost;
  const int64_t for_one = shape.has_device ? kExpertTokensOnDevice : kExpertTokensOnHost;
  int64_t tokens = for_dense;
  for (const TensorSpec& tensor : tensors_of(shape.model)) {
    if (tensor.experts == 0) continue;
    tokens = std::max(tokens, for_one * tensor.experts / tensor.chosen_experts);
  }
  tokens = std::min(tokens, kMostTokensAtOnce);
  if (!keeps_experts_in_place(shape.model, shape.grid)) return tokens;
  // Experts see the tokens of all ranks of Z, and buffers need room for them.
  return std::max(tokens / shape.grid.size(Axis::z), for_dense / kMostShrinkingForPools);
}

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
  run.takes_checkpoints = ports_.takes_checkpoints;
  for (const auto& write : ports_.interludes) {
    run.interludes.push_back(std::make_shared<Program>(write(job, recipe)));
  }
  if (const int64_t groups = run.step->groups(); groups > 1 && has_router_loss(job)) {
    run.interludes.push_back(std::make_shared<Program>(make_update_program(job, ports_.step)));
    run.interludes.push_back(
        std::make_shared<Program>(make_census_program(job, recipe.batching(), ports_.step)));
    run.prelude_runs = {1, groups};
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
  if (has_router_loss(job_)) {
    count += std::ssize(make_update_program(sample, ports_.step).operations()) +
             std::ssize(make_census_program(sample, longest.batching(), ports_.step).operations());
  }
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
  const int64_t tokens = micro_batch_tokens(JobShape::of(job_));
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

Arenas Planner::smallest_arenas() const {
  return RecipePlacer(leanest_programs(usual_batching(fewest_rows_))).smallest_arenas();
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

Setting Planner::first_setting(const SearchSpace& space, const Arenas& arenas,
                               const Machine& machine, const Effort& effort) const {
  const Batching batching = space.recipe(space.prefetching()).batching();
  const int64_t layers = layers_in_miniature(batching);
  if (layers >= std::ssize(job_.decoder.config().layers)) return space.prefetching();
  return space.nearest(
      estimate(JobShape::of(job_), pins_.pinned_to(batching), arenas, machine,
               {.layers = layers, .effort = {std::min(effort.descending, kMostMiniatureEffort)}},
               ranks_)
          .setting);
}

std::optional<Plan> Planner::plan_with(const SearchSpace& space, const Setting& setting,
                                       const Arenas& arenas, const Machine& machine) const {
  Plan plan{.recipe = space.recipe(setting),
            .setting = setting,
            .windows = SearchSpace::windows(setting, arenas)};
  std::optional<RunSchedules> schedules =
      RecipePlacer(programs(plan.recipe)).place_run(arenas, plan.windows);
  if (on_any_rank(ranks_, !schedules)) return std::nullopt;
  plan.schedules = std::move(schedules).value();
  plan.step_seconds =
      std::ranges::max(from_all_ranks(ranks_, simulate(plan.schedules.step, machine).seconds));
  return plan;
}

Plan Planner::plan(const Batching& batching, const Arenas& arenas, const Machine& machine,
                   const std::optional<Effort>& effort) const {
  const Arenas room = room_for(batching, arenas);
  const SearchSpace space(job_, pins_, effective(batching));
  if (!effort) return plan_with(space, space.fastest(), room, machine).value();
  const Setting start = first_setting(space, room, machine, *effort);
  // A search of so long a step gets only as far as the frugal setting, which is next to this one.
  const bool is_long =
      operations_in_group(batching) * (job_.has_device ? 2 : 1) > kLongStepOperations;
  if (is_long && start[kRecomputedQuarters] == 4 &&
      start[kRegatheredQuarters] == space.frugal()[kRegatheredQuarters]) {
    if (std::optional<Plan> plan = plan_with(space, start, room, machine)) return std::move(*plan);
  }
  const auto cost = [&](const RecipePlacer& placer, const Setting& setting) {
    return step_cost(placer, room, SearchSpace::windows(setting, room), machine);
  };
  const Found found = search(
      {space, std::bind_front(&Planner::programs, this), cost, machine, ranks_}, start, *effort);
  TIERCEL_ASSERT(std::isfinite(found.cost.weighted_seconds));
  return plan_with(space, found.setting, room, machine).value();
}

}  // namespace tiercel
