#include "tiercel/engine/run/rank_trainer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "tiercel/comm/agreement.h"
#include "tiercel/core/stopwatch.h"
#include "tiercel/engine/run/router_metrics.h"
#include "tiercel/model/bounds.h"
#include "tiercel/optim/learning_rate.h"
#include "tiercel/passes/census_program.h"
#include "tiercel/passes/shard_transfer.h"
#include "tiercel/plan/budget/arena_budget.h"

namespace tiercel {
namespace {

/// So many skipped steps in a row end a run, as do more than half of a short one's.
constexpr int64_t kLongestStreak = 10;
/// Within a step, ranks wait for each other about this often, to learn whether it is cut short.
constexpr double kSecondsBetweenMeetings = 2;
/// Of a step's progress: a forward pass, beside another and a backward pass of twice the work.
constexpr double kCensusShare = 0.25;

/// Over all ranks, if a step has several. A pass of an evaluation takes no more, so that its
/// schedule and memory are bounded like a step's.
std::optional<int64_t> rows_in_a_group(const TrainingJob& job, const Recipe& recipe) {
  const GroupLayout layout = job.largest_layout(recipe.batching());
  if (layout.groups == 1) return std::nullopt;
  const Grid& grid = job.decoder.grid();
  return layout.rows * grid.size(Axis::z) * grid.size(Axis::d);
}

std::vector<bool> trained_chunks(const ShardedState& state, const Decoder& decoder) {
  std::vector<bool> is_trained(state.chunks().size(), true);
  for (ParameterId parameter = 0; parameter < std::ssize(decoder.parameters()); ++parameter) {
    const Shard& shard = state.shard(parameter);
    if (shard.frozen()) is_trained[shard.weights.chunk] = false;
  }
  return is_trained;
}

}  // namespace

RankTrainer::RankTrainer(const Settings& settings, const Hardware& hardware, const Pins& pins,
                         const Batches* held_out)
    : settings_(settings),
      hardware_(hardware),
      decoder_(settings.model, {settings.grid, hardware.job.rank()}),
      state_(decoder_.parameters(), decoder_.grid(), settings.precision, settings.optimizer,
             settings.batches.seed),
      cutter_(trained_chunks(state_, decoder_)),
      scorer_(held_out == nullptr ? nullptr
                                  : std::make_unique<RowScorer>(
                                        *held_out, settings.batches.batch_rows, decoder_.grid())),
      ports_(make_ports()),
      planner_({decoder_, state_, settings.precision, settings.batches.batch_rows,
                settings.batches.row_length, hardware.device != nullptr, settings.fill},
               pins, ports_, hardware.job) {}

RunPorts RankTrainer::make_ports() {
  RunPorts ports;
  if (!scorer_) return ports;
  ports.interludes = {[this](const TrainingJob& job, const Recipe& /*recipe*/) {
                        return make_update_program(job, ports_.step);
                      },
                      [this](TrainingJob job, const Recipe& recipe) {
                        if (const auto rows = rows_in_a_group(job, recipe))
                          job.batch_rows = scorer_->even_pass_rows(*rows);
                        return scorer_->program(job, recipe.micro_batch_rows);
                      }};
  return ports;
}

Workload RankTrainer::workload() const {
  return workload_of(settings_.model, settings_.precision, settings_.batches.row_length);
}

void RankTrainer::adopt(Plan plan, Trace* trace) {
  plan_ = std::move(plan);
  trace_ = trace;
  if (const auto rows = rows_in_a_group(planner_.job(), plan_.recipe); rows && scorer_) {
    scorer_->limit_passes_to(*rows);
  }
  executor_.emplace(hardware_, plan_.schedules.arenas, trace != nullptr);
}

void RankTrainer::load(WeightSource& weights, const Executor::Poll& poll, const SavedState* saved) {
  if (saved != nullptr) {
    progress_ = saved->progress;
    ports_.read_moments = saved->read_moments;
  }
  ports_.read_shard = [&](ParameterId parameter, std::span<float> master) {
    if (saved != nullptr && !state_.shard(parameter).frozen()) {
      return saved->read_master(parameter, master);
    }
    read_shard(weights, decoder_.parameters()[parameter], decoder_.grid(), master);
  };
  run(plan_.schedules.load, 0, poll);
  counter_.emplace(hardware_.job, decoder_.grid(), hardware_.store);
}

std::optional<StepMetrics> RankTrainer::step(const Batches& batches, int64_t index,
                                             const Executor::Poll& poll) {
  std::optional<TokenCounts> counted;
  cutter_.attempt([&] { counted = batches.count(index); });
  // A step that has been cut still divides by both.
  const TokenCounts counts = counted.value_or(TokenCounts{.tokens = 1, .targets = 1});
  ports_.step.loss_scale = 1 / static_cast<float>(counts.targets);
  const BatchOptions& shape = settings_.batches;
  ports_.step.whole_rows =
      counts.targets + counts.goldfish_dropped == shape.batch_rows * (shape.row_length - 1);
  ports_.step.fill_row = [&batches, index](int64_t row, const RowBuffers& buffers) {
    batches.fill(index, {row, row + 1}, buffers);
  };
  const RouterCount& routers = decoder_.routers();
  const double router_loss = has_router_loss(planner_.job()) ? settings_.model.router_loss : 0;
  if (router_loss > 0) {
    ports_.step.routers.balance =
        static_cast<float>(router_loss * balance_factor(routers, counts.tokens));
  }
  if (!plan_.schedules.step.preludes.empty()) {
    take_census(index + 1, [&](double fraction) { poll(kCensusShare * fraction); });
    run_groups(index + 1,
               [&](double fraction) { poll(kCensusShare + (1 - kCensusShare) * fraction); });
  } else {
    run_groups(index + 1, poll);
  }
  if (is_cut_on_any_rank()) {
    ports_.step.pending.reset();
    return std::nullopt;
  }

  StepMetrics metrics = counter_->count(ports_.step, counts.targets);
  metrics.step = index + 1;
  metrics.lr = learning_rate_at(settings_.optimizer, index, batches.steps());
  metrics.tokens = counts.tokens;
  metrics.predicted_seconds = plan_.step_seconds;
  if (routers.layers > 0) {
    metrics.routers = router_metrics(routers, counts.tokens, ports_.step.routers.tallies);
    if (router_loss > 0) metrics.loss += router_loss * metrics.routers->loss;
  }
  conclude(metrics, batches.steps());
  return metrics;
}

void RankTrainer::apply_pending_update(const Schedule& update, const Executor::Poll& poll) {
  if (ports_.step.pending) run(update, 0, [&](double /*fraction*/) { poll(0); });
  ports_.step.pending.reset();
}

void RankTrainer::take_census(int64_t step, const Executor::Poll& poll) {
  const std::vector<StepSchedules::Part>& preludes = plan_.schedules.step.preludes;
  apply_pending_update(preludes.at(0).schedule, poll);
  ports_.step.routers.loads.assign(decoder_.routers().experts, 0);
  const int64_t groups = groups_with_rows();
  for (int64_t group = 0; group < groups; ++group) {
    if (is_cut_on_any_rank()) return cutter_.cut();
    ports_.step.group = group;
    const auto in_group = [&](double fraction) {
      poll((static_cast<double>(group) + fraction) / static_cast<double>(groups));
    };
    run(preludes.at(1).schedule, step, std::cref(in_group), nullptr, &cutter_);
  }
}

void RankTrainer::run_groups(int64_t step, const Executor::Poll& poll) {
  StateSink* sink = std::exchange(sink_, nullptr);
  const RunSchedules& schedules = plan_.schedules;
  const int64_t groups = schedules.step.program().groups();
  int64_t wanted = groups > 2 ? groups_with_rows() : groups;
  const double meetings = std::max(1.0, plan_.step_seconds / kSecondsBetweenMeetings);
  const int64_t groups_between_meetings =
      hardware_.job.ranks() == 1 ? 1 : ceil_div(groups, std::llround(meetings));
  for (int64_t group = 0; group < groups; ++group) {
    // The first group and the last have the step's own work to do.
    if (group > 0 && group + 1 < groups) {
      if (group < wanted && group % groups_between_meetings == 0 && is_cut_on_any_rank()) {
        cutter_.cut();
        wanted = 0;
      }
      if (group >= wanted) continue;
    }
    ports_.step.group = group;
    const auto in_group = [&](double fraction) {
      poll((static_cast<double>(group) + fraction) / static_cast<double>(groups));
    };
    if (group == 0 && sink != nullptr) {
      run(schedules.checkpointed_group, step, std::cref(in_group), sink, &cutter_);
    } else {
      run(schedules.step.of_group(group), step, std::cref(in_group), nullptr, &cutter_);
    }
  }
}

int64_t RankTrainer::groups_with_rows() {
  const GroupLayout layout = planner_.job().layout(plan_.recipe.batching());
  RowBuffer buffer(settings_.batches.row_length);
  Range rows = layout.own_rows;
  cutter_.attempt([&] {
    while (!rows.empty() &&
           used_length(buffer.read(ports_.step.fill_row, rows.end - 1).targets) == 0) {
      --rows.end;
    }
  });
  return std::ranges::max(from_all_ranks(hardware_.job, ceil_div(rows.size(), layout.rows)));
}

bool RankTrainer::is_cut_on_any_rank() const {
  return on_any_rank(hardware_.job, cutter_.is_cut());
}

void RankTrainer::conclude(StepMetrics& metrics, int64_t steps) {
  progress_.step = metrics.step;
  metrics.skipped = !std::isfinite(metrics.loss) || !std::isfinite(metrics.grad_norm);
  if (!metrics.skipped) {
    progress_ = {.step = metrics.step, .updates = progress_.updates + 1, .loss = metrics.loss};
    const double clipping = clipping_factor(settings_.optimizer, metrics.grad_norm);
    ports_.step.pending = {progress_.updates, metrics.lr, static_cast<float>(clipping)};
    return;
  }
  ports_.step.pending.reset();
  if (++progress_.skipped_in_a_row < std::min(kLongestStreak, steps / 2 + 1)) return;
  throw RunError(
      "training diverged at step {}: at step {} the loss is still {} and the gradient norm {}. Try "
      "a lower --lr or a longer --warmup.",
      metrics.step - progress_.skipped_in_a_row + 1, metrics.step, metrics.loss, metrics.grad_norm);
}

std::optional<Evaluation> RankTrainer::evaluate(const Executor::Poll& poll,
                                                const std::function<bool()>& is_unwanted) {
  const Stopwatch watch;
  const Schedule& score = plan_.schedules.interludes.at(1);
  const auto run_pass = [&](const Executor::Poll& in_pass) {
    if (on_any_rank(hardware_.job, cutter_.is_cut() || is_unwanted())) return false;
    apply_pending_update(plan_.schedules.interludes.at(0), in_pass);
    run(score, 0, in_pass, nullptr, &cutter_);
    return true;
  };
  std::optional<Evaluation> evaluation = scorer_->evaluate(hardware_.job, run_pass, poll);
  if (is_cut_on_any_rank()) evaluation.reset();
  if (evaluation) evaluation->seconds = watch.seconds();
  // The next step is not to answer for this traffic.
  counter_.emplace(hardware_.job, decoder_.grid(), hardware_.store);
  return evaluation;
}

void RankTrainer::save(ShardPort write, const Executor::Poll& poll) {
  ports_.write_shard = std::move(write);
  StateSink* sink = std::exchange(sink_, nullptr);
  run(sink != nullptr ? plan_.schedules.checkpointed_save : plan_.schedules.save, 0, poll, sink);
  ports_.step.pending.reset();
  counter_.emplace(hardware_.job, decoder_.grid(), hardware_.store);
}

void RankTrainer::run(const Schedule& schedule, int64_t step, const Executor::Poll& poll,
                      StateSink* sink, StepCutter* cutter) {
  executor_->run(schedule, poll, sink, cutter);
  if (trace_ != nullptr) trace_->add(schedule, executor_->timeline(), step);
}

}  // namespace tiercel
