#include "tiercel/plan/forecast/plan_record.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "tiercel/machine/simulator.h"
#include "tiercel/model/parts/routed_rows.h"
#include "tiercel/plan/forecast/plan_charts.h"
#include "tiercel/schedule/names.h"

namespace tiercel {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kFormatVersion = 1;
constexpr double kSecondsPerHour = 3600;

Json rates_json(const StorageRates& rates) {
  return {{"read_bytes_per_second", rates.read_bytes_per_second},
          {"write_bytes_per_second", rates.write_bytes_per_second},
          {"mixed_bytes_per_second", rates.mixed_bytes_per_second}};
}

Json machine_json(const PlanRecord& record) {
  const Machine& machine = record.machine;
  Json rates{{"cpu_flops_per_second", machine.host.flops_per_second},
             {"memory_bytes_per_second", machine.host.memory_bytes_per_second}};
  if (record.shape.has_device) {
    rates["gpu_flops_per_second"] = machine.device.flops_per_second;
    rates["gpu_memory_bytes_per_second"] = machine.device.memory_bytes_per_second;
    rates["gpu_link_bytes_per_second"] = machine.copied_bytes_per_second;
  }
  if (!record.report.paths.empty()) {
    rates["storage"] = rates_json(machine.storage.rates);
    rates["storage"]["sustained"] = machine.storage.sustained;
  }
  for (const Axis axis : kAxes) {
    if (record.shape.grid.size(axis) == 1) continue;
    const Link link = machine.network.link(RankGroup::on(record.shape.grid, axis));
    rates["sent_bytes_per_second"][std::string(1, name_of(axis))] = link.gathered_bytes_per_second;
  }
  return rates;
}

Json recipe_json(const Plan& plan) {
  const Recipe& recipe = plan.recipe;
  return {{"recomputed_layers", recipe.recomputed_layers},
          {"other_layers_keep", recipe.keep == Keep::everything ? "everything" : "projections"},
          {"keeps_logits", recipe.keep_logits},
          {"regathered_layers", recipe.regathered_layers},
          {"overlaps", recipe.overlap},
          {"cpu_update_share", static_cast<double>(recipe.host_updates_in_four) / 4},
          {"prefetch_bytes", plan.windows.host_bytes},
          {"device_prefetch_bytes", plan.windows.device_bytes}};
}

/// Of all ranks. The first has the most rows, so the others' work is scaled from its own.
double step_flops(const PlanRecord& record) {
  const Grid& grid = record.shape.grid;
  // Experts in place are costed as on the busiest rank.
  const double excess = keeps_experts_in_place(record.shape.model, grid) ? kBusiestRankLoad : 1;
  double flops = 0;
  const auto add = [&](const Program& program, int64_t times) {
    for (const Operation& operation : program.operations()) {
      const bool is_of_experts = std::string_view(operation.work.name).starts_with("expert");
      flops += static_cast<double>(times * program.runs_of(operation)) * operation.work.flops /
               (is_of_experts ? excess : 1);
    }
  };
  const StepSchedules& step = record.plan.schedules.step;
  add(step.program(), 1);
  for (const auto& [schedule, runs] : step.preludes) add(*schedule.program, runs);
  return flops * grid.stride(Axis::z) * static_cast<double>(record.shape.batch_rows) /
         static_cast<double>(grid.batch_share(record.shape.batch_rows).size());
}

Json alternatives_json(const std::vector<Alternative>& list, const RunPlan& report) {
  const double run_hours =
      report.step_seconds * static_cast<double>(report.steps) / kSecondsPerHour;
  Json rows = Json::array();
  for (const Alternative& one : list) {
    rows.push_back(
        {{"change", one.change},
         {"speedup", one.speedup},
         {"hours_saved", run_hours * (1 - 1 / one.speedup)},
         {"write_bytes_saved", static_cast<double>(report.run_write_bytes) * (1 - one.write_share)},
         {"caveat", one.caveat}});
  }
  return rows;
}

}  // namespace

std::string PlanRecord::json(const Outlook* outlook) const {
  const StepSchedules& step = plan.schedules.step;
  const Duration simulation = simulate(step, machine);
  const int64_t ranks = shape.grid.ranks();
  const auto places = static_cast<double>(shape.batch_rows * shape.row_length);
  Json all{{"version", kFormatVersion},
           {"source", cluster.empty() ? "measured profile" : "prediction from a cluster file"},
           {"cluster", cluster.empty() ? Json() : Json(cluster)},
           {"family", report.family},
           {"parameters", report.parameters},
           {"active_parameters", report.active_parameters},
           {"adapter_parameters", report.adapter_parameters},
           {"layers", report.layers},
           {"steps", report.steps},
           {"batch_size", report.batch_size},
           {"seq_len", report.seq_len},
           {"step_tokens", std::llround(places * shape.fill.tokens)},
           {"step_target_tokens", std::llround(places * shape.fill.targets)},
           {"epochs", report.epochs > 0 ? Json(report.epochs) : Json()},
           {"lr", report.lr},
           {"warmup", report.warmup},
           {"defaults", report.defaults},
           {"default_reasons", report.default_reasons},
           {"seed", report.seed},
           {"holdout", report.holdout},
           {"device", report.device},
           {"threads", report.threads},
           {"grid", report.grid},
           {"micro_batch", report.micro_batch},
           {"group", report.group},
           {"groups", report.groups},
           {"chunk_bytes", tile_values_of(shape.model) * size_of(shape.precision)},
           {"recipe", recipe_json(plan)},
           {"step_seconds", report.step_seconds},
           {"run_seconds", report.step_seconds * static_cast<double>(report.steps)},
           {"flops_per_second", step_flops(*this) / report.step_seconds},
           {"bottleneck", kResourceNames.at(static_cast<size_t>(simulation.bottleneck()))},
           {"critical_seconds", Json::object()},
           {"memory_budget_bytes", report.memory_budget_bytes},
           {"peak_memory_bytes", report.peak_memory_bytes},
           {"device_arena_bytes", report.device_arena_bytes},
           {"placement", Json::object()},
           {"step_read_bytes", ranks * step.traffic_bytes(Queue::read)},
           {"step_write_bytes", ranks * step.traffic_bytes(Queue::write)},
           {"run_write_bytes", report.run_write_bytes},
           {"paths", Json::array()},
           {"rates", machine_json(*this)}};
  if (report.router_loss) all["router_loss"] = *report.router_loss;
  if (!report.experts.empty()) all["experts"] = report.experts;
  if (!report.attention.empty()) all["attention"] = report.attention;
  for (size_t resource = 0; resource < kResourceNames.size(); ++resource) {
    all["critical_seconds"][kResourceNames.at(resource)] = simulation.critical_seconds.at(resource);
  }
  for (const StatePlacement& state : report.placement) {
    all["placement"][state.name] = {{"device_bytes", state.device_bytes},
                                    {"memory_bytes", state.memory_bytes},
                                    {"storage_bytes", state.storage_bytes}};
  }
  for (size_t i = 0; i < std::min(report.paths.size(), machine.storage.paths.size()); ++i) {
    Json path{{"name", report.paths[i].name}, {"share", report.paths[i].share}};
    path.update(rates_json(machine.storage.paths[i]));
    if (const S3Traffic& s3 = report.paths[i].s3; s3.write_bytes > 0) {
      path["s3"] = {{"write_bytes", s3.write_bytes},
                    {"write_requests", s3.write_requests},
                    {"read_bytes", s3.read_bytes},
                    {"read_requests", s3.read_requests}};
    }
    all["paths"].push_back(path);
  }
  if (outlook != nullptr) {
    all["runners_up"] = alternatives_json(outlook->runners_up, report);
    all["advice"] = alternatives_json(outlook->advice, report);
    if (const auto& batch = outlook->hiding_batch) {
      all["larger_batch"] = {{"batch_size", batch->rows},
                             {"hides_traffic", batch->hides()},
                             {"waiting_share", batch->waiting_share},
                             {"speedup", batch->speedup}};
    }
    all["charts"] = charts_json(plan.schedules, machine);
  }
  // A folder's name need not be UTF-8.
  return all.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace tiercel
