#include "tiercel/engine/train.h"

#include <optional>
#include <string_view>
#include <utility>

#include "tiercel/backend/cpu/cpu_backend.h"
#include "tiercel/checkpoint/checkpointer.h"
#include "tiercel/checkpoint/state_restorer.h"
#include "tiercel/checkpoint/state_writer.h"
#include "tiercel/checkpoint/stored_options.h"
#include "tiercel/comm/agreement.h"
#include "tiercel/core/host.h"
#include "tiercel/core/stopwatch.h"
#include "tiercel/engine/check/checked_device.h"
#include "tiercel/engine/run/held_out.h"
#include "tiercel/engine/run/rank_trainer.h"
#include "tiercel/engine/run/run_files.h"
#include "tiercel/engine/run/run_poller.h"
#include "tiercel/job/device_choice.h"
#include "tiercel/model/weights/fp16_check.h"
#include "tiercel/output/failure.h"
#include "tiercel/output/output_files.h"
#include "tiercel/passes/shard_transfer.h"
#include "tiercel/plan/budgeted_plan.h"
#include "tiercel/plan/forecast/plan_record.h"
#include "tiercel/plan/forecast/plan_watch.h"
#include "tiercel/plan/forecast/run_report.h"
#include "tiercel/plan/layout_choice.h"
#include "tiercel/plan/planner_inputs.h"

namespace tiercel {
namespace {

/// Adds to an error of `work` how the run can be continued.
void telling_way_on(const Checkpointer& checkpoints, const std::function<void()>& work) {
  try {
    work();
  } catch (const SaveError&) {
    throw;
  } catch (const RunError& error) {
    throw RunError("{} {}", as_sentence(error.what()), checkpoints.way_on());
  }
}

/// One rank's part of a training run, between the user's files and the training loop.
class Run {
 public:
  Run(const TrainOptions& options, Resumption& resumption, Communicator& job, RunPoller& poller)
      : options_(options),
        resumption_(resumption),
        job_(job),
        poller_(poller),
        files_(options, job, warnings_),
        threads_(options.threads.value_or(default_threads())) {
    warnings_.deliver();
    resumption_.compare(files_.facts, files_.batches->steps());
    if (resumption_.finished()) return;
    refuse_together(job_, [&] {
      files_.settings.fill = measure_fill(*files_.batches, files_.settings.batches);
    });
    files_.open_outputs(options, job, warnings_);
    warnings_.deliver();
    refuse_together(job_, [&] {
      cpu_ = make_cpu_backend({threads_});
      if (!options_.trace.empty())
        trace_.emplace(trace_path(options_.trace, job_.rank()), job_.rank(), warnings_.sink());
    });
  }

  void train(Device* device, const std::string& device_name) {
    Backend& backend = device != nullptr ? device->backend() : *cpu_;
    resumption_.lend_matmul_choices(backend);
    const Settings& settings = files_.settings;
    const Hardware hardware{*cpu_, device, *files_.store, job_};
    Profile profile = open_profile(settings, hardware, threads_, files_.paths);
    choose_layout(options_, hardware, profile, files_.settings);
    job_.form_grid(settings.grid);
    if (device != nullptr) prepare_device(*device, job_, {settings.grid, job_.rank()});
    RankTrainer trainer(settings, hardware, pins_of(options_), files_.held_out.get());
    ShardCollector collector(trainer.decoder(), job_, files_.writer.get());

    const int64_t steps = files_.batches->steps();
    BudgetedPlan planned =
        plan_within_budget(options_, trainer.planner(), checkpoint_overhead_bytes(trainer.state()),
                           hardware, profile, steps);
    RunPlan report = report_plan(hardware, settings, planned, steps);
    report.attention = training_attention(hardware, settings);
    report.device = device_name;
    report.threads = threads_;
    warnings_.deliver();
    if (job_.rank() == 0 && report.memory_budget_bytes < options_.memory_bytes.value_or(0)) {
      observer_.warning(
          fmt::format("--memory is more than this host has free, so the run keeps to {}",
                      format_bytes(report.memory_budget_bytes)));
    }
    observer_.planned(report);
    std::string record =
        PlanRecord{as_published(report, options_.out), shape_of(settings, device != nullptr),
                   planned.plan, profile.machine()}
            .json();

    Checkpointer checkpoints(options_, resumption_,
                             {settings.model, files_.weights->dtype(), files_.writer.get()},
                             trainer, backend, report, job_, observer_);
    trainer.adopt(std::move(planned.plan), trace_ ? &*trace_ : nullptr);
    if (device != nullptr) warn_if_unpinned(*device, job_, observer_);
    refuse_together(job_, [&] { load(trainer, poller_.poll("loading")); });
    if (checkpoints.are_wanted()) observer_.raise_shield();
    checkpoints.start(std::move(record));
    telling_way_on(checkpoints, [&] { run_steps(trainer, checkpoints, profile); });
    finish(trainer, checkpoints, collector);
  }

 private:
  /// Gives the trainer the checkpoint's state, or else the model's weights.
  void load(RankTrainer& trainer, const Executor::Poll& poll) {
    const std::optional<Checkpoint>& checkpoint = resumption_.checkpoint();
    if (!checkpoint && options_.save_dtype == DType::f16 && !files_.settings.model.lora) {
      Fp16Check weights(*files_.weights);
      trainer.load(weights, poll);
      return weights.require_fit();
    }
    if (!checkpoint) return trainer.load(*files_.weights, poll);
    StateRestorer restorer(checkpoint->folder, checkpoint->manifest, trainer.parameters(),
                           trainer.state(), job_.rank());
    const SavedState saved{checkpoint->manifest.progress,
                           std::bind_front(&StateRestorer::read_master, &restorer),
                           std::bind_front(&StateRestorer::read_moments, &restorer)};
    trainer.load(*files_.weights, poll, &saved);
  }

  void run_steps(RankTrainer& trainer, Checkpointer& checkpoints, Profile& profile) {
    PlanWatch plan_watch(trainer.plan(), profile);
    const Executor::Poll training = poller_.poll("training", &trainer.cutter());
    HeldOutEvaluator held_out(options_, trainer, observer_, files_.batches->steps(),
                              poller_.poll("evaluating", &trainer.cutter()));
    Stopwatch watch;
    const auto record = [&](StepMetrics& metrics) {
      checkpoints.after_step(metrics);
      metrics.seconds = std::exchange(watch, {}).seconds();
      const auto drift = plan_watch.add(trainer.timeline(), metrics.seconds);
      if (drift && job_.rank() == 0) observer_.warning(*drift);
      held_out.complete(metrics);
      if (metrics.evaluation) watch = {};
      checkpoints.log(metrics);
      observer_.stepped(metrics);
      if (metrics.evaluation) observer_.evaluated(*metrics.evaluation);
      if (checkpoints.save_if_failed(poller_.poll("saving"))) watch = {};
    };
    for (int64_t step = trainer.progress().step; step < files_.batches->steps(); ++step) {
      checkpoints.before_step();
      std::optional<StepMetrics> metrics = trainer.step(*files_.batches, step, training);
      if (metrics) record(*metrics);
      if (!checkpoints.goes_on() || !metrics) break;
    }
  }

  /// Saves the model or a checkpoint, and only then throws what went wrong on the way.
  void finish(RankTrainer& trainer, Checkpointer& checkpoints, ShardCollector& collector) {
    const std::exception_ptr own = observer_.held() ? observer_.held() : trainer.cutter().cause();
    const std::string mishap = failure_on_any_rank(job_, [&] {
      try {
        if (own) std::rethrow_exception(own);
      } catch (const std::exception& error) {
        throw RunError("{}", error.what());
      }
    });
    std::string outcome = "The run had reached its end, and the model is saved.";
    if (mishap.empty() || trainer.progress().step == files_.batches->steps()) {
      telling_way_on(checkpoints, [&] { checkpoints.finish(collector, poller_.poll("saving")); });
    } else {
      outcome = checkpoints.rescue(poller_.poll("saving"));
    }
    warnings_.deliver();
    if (observer_.held()) {
      if (!mishap.empty() && job_.rank() == 0) observer_.note(outcome);
      std::rethrow_exception(observer_.held());
    }
    if (!mishap.empty()) throw RunError("{} {}", as_sentence(mishap), outcome);
  }

  const TrainOptions& options_;
  Resumption& resumption_;
  Communicator& job_;
  RunPoller& poller_;
  ShieldedObserver& observer_ = poller_.observer();
  WarningQueue& warnings_ = poller_.warnings();
  RunFiles files_;
  int threads_;
  std::unique_ptr<Backend> cpu_;
  std::optional<Trace> trace_;
};

void train_on(Device* device, const std::string& device_name, const TrainOptions& options,
              Communicator& job, Observer& observer) {
  RunPoller poller(observer);
  Resumption resumption(options, device, job, poller.observer());
  resumption.attempt([&](const TrainOptions& resumed) {
    Run run(resumed, resumption, job, poller);
    if (!resumption.finished()) run.train(device, device_name);
  });
}

}  // namespace

void check_training(const TrainOptions& options, int ranks) {
  Observer silent;
  TrainOptions without_data = with_stored_options(options, *make_single_process(), silent);
  without_data.tokens = without_data.eval_tokens = "";
  resolve_settings(without_data, ranks);
  check_run_folder(options, ranks);
  // Under `auto` this waits for the ranks: starting the driver here would cost a launcher memory.
  if (options.device == DeviceChoice::cuda && ranks == 1) choose_device(options.device);
}

void train(const TrainOptions& options, Communicator& job, Observer& observer) {
  const OpenedDevice device = open_device(options.device, options.resources(), job, observer);
  train_on(device.gpu.get(), device.description, options, job, observer);
}

void train(const TrainOptions& options, Device& device, Communicator& job, Observer& observer) {
  train_on(&device, device.description(), options, job, observer);
}

}  // namespace tiercel
