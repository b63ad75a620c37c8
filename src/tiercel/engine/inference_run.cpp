#include "tiercel/engine/inference_run.h"

#include <algorithm>
#include <utility>

#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/comm/agreement.h"
#include "tiercel/core/host.h"
#include "tiercel/core/machine_cache.h"
#include "tiercel/core/ram_disk.h"
#include "tiercel/engine/check/checked_device.h"
#include "tiercel/job/model_source.h"
#include "tiercel/machine/measuring.h"
#include "tiercel/model/bounds.h"
#include "tiercel/model/weights/file_memory.h"
#include "tiercel/model/weights/stored_adapter.h"
#include "tiercel/output/cut_off_saves.h"
#include "tiercel/passes/shard_transfer.h"
#include "tiercel/plan/budget/arena_budget.h"
#include "tiercel/plan/forecast/run_report.h"
#include "tiercel/plan/search/step_cost.h"
#include "tiercel/program/selection.h"

namespace tiercel {
namespace {

// Enough for matmuls at nearly full speed.
constexpr int64_t kHostMicroBatchTokens = 1024;
constexpr int64_t kDeviceMicroBatchTokens = 4096;
/// The programs are there already. This is for their placements and schedules.
constexpr int64_t kBookkeepingBytesPerOperation = 1536;

/// The folder for temporary files comes last, since it is often in memory. A final slash keeps a
/// comma in a folder's name from being read as an option.
std::unique_ptr<ChunkStore> open_store(StoreOptions options) {
  if (!options.paths.empty()) return open_chunk_store(options);
  if (const std::filesystem::path cache = cache_folder(); !cache.empty()) {
    options.paths = {folder_on_disk(cache / "scratch/")};
    try {
      return open_chunk_store(options);
    } catch (const UserError&) {  // NOLINT(bugprone-empty-catch): a home may be read-only.
    }
  }
  options.paths = {folder_on_disk(std::filesystem::temp_directory_path() / "")};
  return open_chunk_store(options);
}

int64_t bookkeeping_bytes(const RunPrograms& programs) {
  int64_t count = std::ssize(programs.load->operations()) + std::ssize(programs.step->operations());
  for (const auto& interlude : programs.interludes) count += std::ssize(interlude->operations());
  return count * kBookkeepingBytesPerOperation * (programs.step->has_device() ? 2 : 1);
}

/// It must not outlive `run` and `placer`.
MemoryDemand demand_of_inference(const TrainingJob& job, const InferenceRun::Programs& programs,
                                 const RunPrograms& run, const RecipePlacer& placer) {
  return {.workload = workload_of(job.decoder.config(), job.precision, job.row_length),
          .state = run.step->chunks(),
          .fixed_bytes = bookkeeping_bytes(run) + programs.caller_bytes +
                         file_memory_bytes(job.decoder.config()),
          .smallest_device_bytes = placer.smallest_device_bytes(),
          .smallest_host_bytes = [&](int64_t device) { return placer.smallest_host_bytes(device); },
          .held_bytes = [&] { return held_bytes(*run.step); },
          .smaller_job = programs.smaller_job};
}

/// The machine is measured only if something has to spill. All ranks call it.
Windows choose_windows(const RecipePlacer& placer, const TrainingJob& job, const Hardware& hardware,
                       const ArenaBudget& budget) {
  if (!budget.path_in_ram.empty()) return {};
  if (!on_any_rank(hardware.job, !placer.stays_resident(budget.arenas))) return {};
  const Pages scratch = budget.probe_scratch();
  Machine machine = measure_machine(hardware, job.decoder.grid(), job.precision, scratch.span(),
                                    budget.device_probe_bytes);
  refuse_together(hardware.job, [&] { measure_storage(hardware.store, scratch.span(), machine); });
  return fastest_windows(placer, budget.arenas, machine);
}

}  // namespace

InferenceRun::InferenceRun(const InferenceOptions& options, const RowOptions& rows,
                           const InferenceSite& site)
    : options_(options),
      job_(site.job),
      observer_(site.observer),
      opened_(site.device == nullptr
                  ? open_device(options.device, options.resources, job_, observer_)
                  : OpenedDevice{nullptr, site.device->description()}),
      device_(site.device != nullptr ? site.device : opened_.gpu.get()),
      threads_(options.resources.threads.value_or(default_threads())) {
  refuse_together(job_, [&] { open_files(rows); });
  warnings_.deliver();
  const Grid grid{settings_.grid, job_.rank()};
  job_.form_grid(grid.shape);
  if (device_ != nullptr) prepare_device(*device_, job_, grid);
  shard_state();
}

InferenceRun::InferenceRun(const InferenceOptions& options, const RowOptions& rows,
                           const InferenceSite& site, const JobOutline& outline)
    : options_(options), job_(site.job), observer_(site.observer), device_(nullptr), threads_(1) {
  describe_model(rows, outline.ranks);
  shard_state();
}

void InferenceRun::shard_state() {
  const Grid grid{settings_.grid, job_.rank()};
  decoder_.emplace(settings_.model, grid);
  parameters_ = decoder_->parameters();
  for (Parameter& parameter : parameters_) parameter.frozen = true;
  state_.emplace(parameters_, grid, settings_.precision, settings_.optimizer, 0);
}

void InferenceRun::describe_model(const RowOptions& rows, int ranks) {
  settings_ = resolve_inference_settings(options_, rows, ranks);
  // Merged into bf16 weights, much of what an adapter has learned would be rounded away.
  if (!options_.adapter.empty()) {
    settings_.model.lora = StoredAdapter(options_.adapter, settings_.model).config().lora;
  }
}

void InferenceRun::open_files(const RowOptions& rows) {
  const Warn warn_once =
      job_.rank() == 0 ? warnings_.sink() : [](const std::string& /*message*/) {};
  finish_inputs_saves(options_.paths(),
                      [&](const std::string& message) { observer_.note(message); });
  describe_model(rows, job_.ranks());
  for (const std::string& warning : settings_.model.warnings) {
    // Only training would apply it.
    if (warning.find("asks for dropout") == std::string::npos) warn_once(warning);
  }
  weights_ = open_starting_weights(options_.weights(), settings_.model, warn_once);
  cpu_ = make_cpu_backend({threads_});
  store_ = open_store({.paths = options_.resources.offload,
                       .host_ranks = static_cast<int>(job_.host_ranks().size()),
                       .warn = warnings_.sink(),
                       .timeout_seconds = options_.resources.storage_timeout_seconds});
}

TrainingJob InferenceRun::job(int64_t rows, int64_t row_length) const {
  return {*decoder_, *state_, settings_.precision, rows, row_length, device_ != nullptr};
}

int64_t InferenceRun::micro_batch_rows(int64_t row_length) const {
  const int64_t tokens = device_ != nullptr ? kDeviceMicroBatchTokens : kHostMicroBatchTokens;
  return options_.micro_batch.value_or(std::max<int64_t>(1, tokens / row_length));
}

RunPrograms InferenceRun::all_programs(const TrainingJob& job, Programs& programs) {
  read_shard_ = [this](ParameterId parameter, std::span<float> values) {
    read_shard(*weights_, parameters_[parameter], decoder_->grid(), values);
  };
  RunPrograms run{
      .load = std::make_shared<Program>(make_load_program(job, read_shard_, no_moments_)),
      .step = std::make_shared<Program>(std::move(programs.pass)),
      .save = std::make_shared<Program>(job.new_program(Lifetime::closing))};
  if (programs.interlude) {
    run.interludes.push_back(std::make_shared<Program>(std::move(*programs.interlude)));
  }
  return run;
}

LeastMemory InferenceRun::least_memory(const TrainingJob& job, Programs programs,
                                       const JobOutline& outline) {
  const RunPrograms run = all_programs(job, programs);
  const RecipePlacer placer(run);
  const std::filesystem::path cache = cache_folder();
  return least_for(options_.device, options_.resources, outline,
                   demand_of_inference(job, programs, run, placer),
                   cache.empty() ? std::filesystem::temp_directory_path() : cache / "scratch");
}

void InferenceRun::load(const TrainingJob& job, Programs programs) {
  const RunPrograms run = all_programs(job, programs);
  const RecipePlacer placer(run);
  const ArenaBudget budget = budget_arenas(options_.resources, hardware(),
                                           demand_of_inference(job, programs, run, placer));
  BudgetedPlan planned{.budget = budget.memory};
  planned.plan.recipe.micro_batch_rows = std::min(micro_batch_rows(job.row_length), job.batch_rows);
  planned.plan.recipe.group = job.largest_layout(planned.plan.recipe.batching()).micro_batches;
  planned.plan.schedules =
      placer.schedules(budget.arenas, choose_windows(placer, job, hardware(), budget));
  reserve_storage(hardware(), budget, planned.plan.schedules);
  divide_selected_chunks(*run.step, *store_);

  RunPlan report = report_plan(hardware(), settings_, planned, programs.passes);
  report.seq_len = job.row_length;
  report.batch_size = job.batch_rows;
  report.device = opened_.description;
  report.threads = threads_;
  warnings_.deliver();
  observer_.planned(report);

  schedules_ = std::move(planned.plan.schedules);
  executor_.emplace(hardware(), schedules_.arenas, false);
  refuse_together(job_, [&] { executor_->run(schedules_.load, poll("loading")); });
}

Executor::Poll InferenceRun::poll(std::string_view phase) {
  return [this, phase](double fraction) {
    warnings_.deliver();
    observer_.progress(phase, fraction);
  };
}

}  // namespace tiercel
