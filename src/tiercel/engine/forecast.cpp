#include "tiercel/engine/forecast.h"

#include <unistd.h>

#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/checkpoint/state_writer.h"
#include "tiercel/comm/agreement.h"
#include "tiercel/core/host.h"
#include "tiercel/core/ram_disk.h"
#include "tiercel/engine/check/checked_device.h"
#include "tiercel/engine/run/rank_trainer.h"
#include "tiercel/job/device_choice.h"
#include "tiercel/job/warning_queue.h"
#include "tiercel/plan/forecast/plan_record.h"
#include "tiercel/plan/forecast/run_report.h"
#include "tiercel/plan/layout_choice.h"
#include "tiercel/plan/planner_inputs.h"

namespace tiercel {
namespace {

/// A folder that exists on the disk where a run would keep its scratch.
std::filesystem::path default_scratch(const std::filesystem::path& out) {
  std::error_code error;
  std::filesystem::path folder = absolute(out.empty() ? "." : out, error).lexically_normal();
  while (!is_directory(folder, error) && folder.has_relative_path()) folder = folder.parent_path();
  if (out.empty() && access(folder.c_str(), W_OK) != 0) {
    folder = std::filesystem::temp_directory_path(error);
  }
  // The final slash keeps a comma in the folder's name from being read as an option.
  return folder_on_disk(folder / "");
}

}  // namespace

std::string forecast(const TrainOptions& options, Communicator& job, Observer& observer) {
  const OpenedDevice device = open_device(options.device, options.resources(), job, observer);
  const int threads = options.threads.value_or(default_threads());
  WarningQueue warnings(observer);
  StoreOptions paths{.paths = options.offload,
                     .host_ranks = static_cast<int>(job.host_ranks().size()),
                     .warn = warnings.sink()};
  if (options.offload.empty()) paths.paths = {default_scratch(options.out)};
  Settings settings;
  int64_t steps = 0;
  std::unique_ptr<Backend> cpu;
  std::unique_ptr<ChunkStore> store;
  refuse_together(job, [&] {
    settings = resolve_settings(options, job.ranks());
    steps = size_up_data(options, settings);
    cpu = make_cpu_backend({threads});
    store = open_chunk_store(paths);
  });

  const Hardware hardware{*cpu, device.gpu.get(), *store, job};
  Profile profile = open_profile(settings, hardware, threads, paths.paths);
  choose_layout(options, hardware, profile, settings);
  if (job.ranks() > 1) measure_for_layout(settings, hardware, profile);
  job.form_grid(settings.grid);
  if (device.gpu) prepare_device(*device.gpu, job, {settings.grid, job.rank()});
  const RankTrainer trainer(settings, hardware, pins_of(options));
  const BudgetedPlan planned =
      plan_within_budget(options, trainer.planner(), checkpoint_overhead_bytes(trainer.state()),
                         hardware, profile, steps);
  RunPlan report = report_plan(hardware, settings, planned, steps);
  report.attention = training_attention(hardware, settings);
  report.device = device.description;
  report.threads = threads;
  warnings.deliver();
  if (job.rank() != 0) return {};

  const JobShape shape = shape_of(settings, hardware.device != nullptr);
  const Machine& machine = profile.machine();
  const Outlook outlook =
      weigh_alternatives({shape, pins_of(options), planned.room, machine, planned.plan,
                          rank_grids(shape, planned.room, machine, pins_of(options))});
  return PlanRecord{report, shape, planned.plan, machine}.json(&outlook);
}

}  // namespace tiercel
