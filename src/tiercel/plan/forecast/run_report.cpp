#include "tiercel/plan/forecast/run_report.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "tiercel/comm/agreement.h"
#include "tiercel/job/option_words.h"
#include "tiercel/model/bounds.h"
#include "tiercel/model/lora.h"
#include "tiercel/model/tensors.h"
#include "tiercel/plan/budget/arena_budget.h"
#include "tiercel/schedule/names.h"
#include "tiercel/store/s3/s3_path.h"

namespace tiercel {
namespace {

/// "1 step", "2 steps".
std::string with_noun(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", fmt::group_digits(count), noun, count == 1 ? "" : "s");
}

void report_defaults(const Settings& settings, RunPlan& report) {
  const ChosenDefaults& chosen = settings.chosen;
  std::vector<std::string> choices;
  const auto add = [&](bool is_chosen, const char* option, std::string words) {
    if (!is_chosen) return;
    report.defaults.emplace_back(option);
    choices.push_back(std::move(words));
  };
  const auto explain = [&](const std::string& reason) {
    if (choices.empty()) return;
    report.default_reasons.push_back(fmt::format("for {}: {}", reason, fmt::join(choices, " ")));
    choices.clear();
  };
  if (chosen.data) {
    add(chosen.row_length, "seq_len", fmt::format("--seq-len {}", report.seq_len));
    add(chosen.batch_rows, "batch_size", fmt::format("--batch-size {}", report.batch_size));
    add(chosen.epochs, "epochs", fmt::format("--epochs {}", report.epochs));
    explain(fmt::format("{} with {}", with_noun(chosen.data->records, "record"),
                        with_noun(chosen.data->targets, "target token")));
  }
  add(chosen.rate, "lr", fmt::format("--lr {}", report.lr));
  add(chosen.warmup, "warmup", fmt::format("--warmup {}", report.warmup));
  const bool all_are_active = report.active_parameters == report.parameters;
  explain(fmt::format(
      "{}{} and {}", report.adapter_parameters > 0 ? "LoRA on " : "",
      with_noun(report.active_parameters, all_are_active ? "parameter" : "active parameter"),
      with_noun(report.steps, "step")));
  if (chosen.router_loss) report.defaults.emplace_back("router_loss");
}

struct RankPlan {
  Footprint device;
  Footprint host;
  int64_t arena_bytes = 0;
  int64_t run_write_bytes = 0;
};

/// Takes every rank to move as much as this one.
S3Traffic estimate_s3_traffic(const RunSchedules& schedules, int64_t steps, int ranks,
                              double share) {
  S3Traffic traffic;
  const auto add = [&](const Schedule& schedule, int64_t runs) {
    const double times = static_cast<double>(runs) * ranks;
    for (const Queue queue : {Queue::write, Queue::read}) {
      const bool writes = queue == Queue::write;
      for (const Entry& entry : schedule.queue(queue)) {
        (writes ? traffic.write_bytes : traffic.read_bytes) +=
            times * share * static_cast<double>(entry.bytes);
        (writes ? traffic.write_requests : traffic.read_requests) +=
            times * expected_s3_requests(entry.bytes, share);
      }
    }
  };
  add(schedules.load, 1);
  for (const auto& [schedule, runs] : schedules.step.preludes) add(schedule, runs * steps);
  for (const auto& [schedule, runs] : schedules.step.parts) add(schedule, runs * steps);
  return traffic;
}

}  // namespace

RunPlan report_ranks(Communicator& job, const Settings& settings, const BudgetedPlan& planned,
                     int64_t steps) {
  const Plan& plan = planned.plan;
  const MemoryBudget& budget = planned.budget;
  const RunSchedules& schedules = plan.schedules;
  const int64_t written = schedules.load.traffic_bytes(Queue::write) +
                          steps * schedules.step.traffic_bytes(Queue::write) +
                          schedules.save.traffic_bytes(Queue::write);
  const std::vector<RankPlan> ranks = from_all_ranks(
      job, RankPlan{schedules.device, schedules.host,
                    std::max(schedules.arenas.host_bytes, planned.probe_bytes), written});
  RunPlan report{
      .family = settings.model.family,
      .parameters = parameter_count(settings.model),
      .active_parameters = active_parameter_count(settings.model),
      .adapter_parameters = adapter_parameter_count(settings.model),
      .steps = steps,
      .seq_len = settings.batches.row_length,
      .batch_size = settings.batches.batch_rows,
      .micro_batch = plan.recipe.micro_batch_rows,
      .group = plan.recipe.group,
      .groups = schedules.step.program().groups(),
      .grid = settings.grid,
      .layers = std::ssize(settings.model.layers),
      .recomputed_layers = plan.recipe.recomputed_layers,
      .memory_budget_bytes = budget.host_bytes,
      .peak_memory_bytes = budget.host_fixed_bytes,
      .device_arena_bytes = schedules.arenas.device_bytes,
      .step_seconds = plan.step_seconds,
      .seed = settings.batches.seed,
      .holdout = settings.batches.holdout,
      .epochs = settings.batches.steps || !settings.chosen.data ? 0 : settings.batches.epochs,
      .lr = settings.optimizer.learning_rate.value_or(0),
      .warmup = settings.optimizer.warmup_steps};
  if (has_experts(settings.model)) {
    report.router_loss = settings.model.router_loss;
    if (Grid{settings.grid}.size(Axis::z) > 1) {
      report.experts = word_for_experts(settings.model.experts_in_place);
    }
  }
  report_defaults(settings, report);
  for (const int rank : job.host_ranks()) report.peak_memory_bytes += ranks[rank].arena_bytes;
  for (size_t kind = 0; kind < kKindNames.size(); ++kind) {
    StatePlacement& placement = report.placement.emplace_back(StatePlacement{kKindNames[kind]});
    for (const RankPlan& rank : ranks) {
      placement.device_bytes += rank.device.memory_bytes[kind];
      placement.memory_bytes += rank.host.memory_bytes[kind];
      placement.storage_bytes += rank.host.storage_bytes[kind];
    }
  }
  for (const RankPlan& rank : ranks) report.run_write_bytes += rank.run_write_bytes;
  return report;
}

Workload attention_workload(const Settings& settings) {
  return workload_of(settings.model, settings.precision, settings.batches.row_length,
                     Grid{settings.grid}.size(Axis::x));
}

std::string training_attention(const Hardware& hardware, const Settings& settings) {
  if (hardware.device == nullptr) return {};
  return hardware.device->backend().describe_attention(attention_workload(settings));
}

RunPlan report_plan(const Hardware& hardware, const Settings& settings, const BudgetedPlan& planned,
                    int64_t steps) {
  RunPlan report = report_ranks(hardware.job, settings, planned, steps);
  if (report.run_write_bytes == 0) return report;
  for (const PathStatus& path : hardware.store.paths()) {
    report.paths.push_back(
        {path.name, path.read_bytes_per_second, path.write_bytes_per_second, path.share});
    if (path.name.starts_with("s3://")) {
      report.paths.back().s3 =
          estimate_s3_traffic(planned.plan.schedules, steps, hardware.job.ranks(), path.share);
    }
  }
  return report;
}

}  // namespace tiercel
