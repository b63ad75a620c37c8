#include "tiercel/checkpoint/checkpointer.h"

#include <algorithm>
#include <utility>

#include "tiercel/checkpoint/final_save.h"
#include "tiercel/checkpoint/room.h"
#include "tiercel/comm/agreement.h"
#include "tiercel/core/folder.h"
#include "tiercel/output/failure.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

/// For the small files that put a model in place, beside its record.
constexpr int64_t kSpareRoomBytes = int64_t{256} * 1024;

/// What one rank wants after a step.
struct Wishes {
  int32_t stop_request = 0;
  int32_t is_late = 0;
  int32_t is_due = 0;
};

/// What all manifests of a run share.
Manifest common_manifest(const TrainOptions& options, const Resumption& resumption,
                         const RunModel& model, const RunPlan& plan) {
  Manifest manifest = resumption.identity();
  manifest.save_dtype = options.save_dtype.value_or(model.input_dtype);
  manifest.save_dtype_is_inherited = !options.save_dtype;
  manifest.batch_size = plan.batch_size;
  manifest.grid = plan.grid;
  if (!plan.experts.empty()) manifest.experts_in_place = model.config.experts_in_place;
  manifest.micro_batch = plan.micro_batch;
  manifest.group = plan.group;
  manifest.tile_values = model.config.tile_values;
  return manifest;
}

Companions companions_of(const TrainOptions& options, const RunModel& model) {
  if (model.writer == nullptr) return {};
  Companions companions{.model_files = model.writer->companions()};
  // An adapter's folder has none, and an export needs it.
  if (model.config.lora) {
    const File config = File::open(options.model / "config.json");
    std::string text(config.size(), '\0');
    config.read_at(0, std::as_writable_bytes(std::span(text)));
    companions.model_files.emplace("config.json", text_content(std::move(text)));
  }
  return companions;
}

}  // namespace

Checkpointer::Checkpointer(const TrainOptions& options, Resumption& resumption,
                           const RunModel& model, CheckpointSource& source, Backend& backend,
                           const RunPlan& plan, Communicator& job, Observer& observer)
    : options_(options),
      resumption_(resumption),
      source_(source),
      writer_(model.writer),
      steps_(plan.steps),
      job_(job),
      observer_(observer),
      site_(options.out, resumption.claim()),
      pacing_(options.checkpoints),
      saver_({options.out, options.checkpoints.keep, plan.threads, resumption.own_step()},
             resumption.claim(), job, source.parameters(), source.state()),
      companions_(companions_of(options, model)),
      attempts_(parts(), backend, common_manifest(options, resumption, model, plan), companions_) {
  resumption.settle(plan);
  if (pacing_.saves()) check_room(plan);
}

void Checkpointer::check_room(const RunPlan& plan) {
  const std::vector<int64_t> bytes = from_all_ranks(job_, saver_.own_bytes());
  const std::vector<int>& ranks = resumption_.claim().ranks();
  const std::optional<Checkpoint>& resumed = resumption_.checkpoint();
  RoomNeeds needs{.saves = pacing_.expected_saves(resumed ? resumed->manifest.progress.step : 0,
                                                  steps_, plan.step_seconds),
                  .keep = options_.checkpoints.keep,
                  .inherited = saver_.saved_step() > 0 ? std::ssize(saver_.folder().steps()) : 0,
                  .share_of_ranks = static_cast<double>(ranks.size()) / job_.ranks()};
  for (const int rank : ranks) needs.checkpoint_bytes += bytes[rank];
  for (const auto& [name, content] : companions_.model_files) {
    needs.checkpoint_bytes += content.bytes;
  }
  refuse_together(job_, [&] {
    if (!ranks.empty()) require_room(saver_.folder(), needs, plan, observer_);
  });
  if (job_.rank() != 0 || needs.saves == 0) return;
  observer_.note(fmt::format("Saves    a checkpoint of {} {}, and keeps {} in {}",
                             format_bytes(needs.checkpoint_bytes), pacing_.describe(), needs.keep,
                             saver_.folder().root().string()));
}

void Checkpointer::start(std::string plan_json) {
  if (job_.rank() == 0) {
    failure_of([&] { sync_folder(options_.out / ".."); });  // It may be new, or not ours to read.
    // The record of the run before would hide this one's checkpoints.
    if (fs::remove(options_.out / kRecordName)) sync_folder(options_.out);
    site_.expect_no_record(true);
    site_.keep_spare_room(kSpareRoomBytes + std::ssize(format_manifest(attempts_.manifest())));
    logs_.emplace(site_, std::move(plan_json), observer_);
    companions_.metrics = [this] { return logs_->metrics(); };
    if (resumption_.checkpoint()) logs_->continue_from(*resumption_.checkpoint());
    logs_->write();
  }
  saver_.clear();
  if (pacing_.saves() && on_any_rank(job_, options_.checkpoints.deadline.has_value())) {
    pacing_.expect_save_to_take(saver_.estimate_seconds());
  }
  pacing_.start();
  observer_.started(source_.progress().step);
}

void Checkpointer::before_step() {
  if (is_due_) failure_ = attempts_.begin();
}

void Checkpointer::after_step(const StepMetrics& metrics) {
  if (metrics.skipped && job_.rank() == 0) {
    observer_.warning(fmt::format("step {} is skipped: its loss is {} and its gradient norm {}",
                                  metrics.step, metrics.loss, metrics.grad_norm));
  }
  // Weights that give no finite loss must not push the last good ones out. It stays due.
  if (metrics.skipped) {
    if (saver_.is_saving()) saver_.discard();
    failure_.clear();
    return;
  }
  is_due_ = false;
  if (saver_.is_saving()) failure_ = attempts_.commit();
}

void Checkpointer::log(const StepMetrics& metrics) {
  if (!logs_) return;
  logs_->add(metrics);
  if (logs_->write().empty() && !attempts_.has_given_up() && saver_.has_lost_newest())
    pacing_.hasten();
}

bool Checkpointer::save_if_failed(const Executor::Poll& poll) {
  std::string failure = std::exchange(failure_, {});
  if (failure.empty() || source_.progress().step == steps_) return false;
  pacing_.step_ended();
  attempts_.wait_for_checkpoint(std::move(failure), poll);
  pacing_.pause_ended();
  return true;
}

bool Checkpointer::goes_on() {
  const int64_t step = source_.progress().step;
  if (!pacing_.saves() || step == steps_) return true;
  pacing_.step_ended();
  const Wishes own{observer_.stop_request(), pacing_.is_late() ? 1 : 0,
                   step > saver_.saved_step() && pacing_.is_due(step) ? 1 : 0};
  for (const Wishes& wishes : from_all_ranks(job_, own)) {
    end_.stop_request = std::max(end_.stop_request, wishes.stop_request);
    end_.out_of_time |= wishes.is_late != 0;
    is_due_ |= wishes.is_due != 0;
  }
  return !end_.is_paused();
}

void Checkpointer::finish(ShardCollector& collector, const Executor::Poll& poll) {
  end_.step = source_.progress().step;
  end_.loss = source_.progress().loss;
  if (end_.is_paused()) {
    pause(poll);
  } else {
    FinalSave(parts(), attempts_, collector, writer_, logs_ ? &*logs_ : nullptr, poll).run();
  }
  observer_.ended(end_);
}

void Checkpointer::pause(const Executor::Poll& poll) {
  if (const std::string failure = attempts_.insist_on_checkpoint(poll); !failure.empty()) {
    throw SaveError("the run stopped after step {}, and could not save it: {} {}", end_.step,
                    as_sentence(failure), attempts_.way_on());
  }
  if (job_.rank() != 0) return;
  logs_->write();
  observer_.note(fmt::format("Stopped after step {} of {}{}. {}", end_.step, steps_,
                             end_.stop_request > 0 ? "" : ", ahead of the time limit",
                             attempts_.way_on()));
}

std::string Checkpointer::rescue(const Executor::Poll& poll) {
  std::string failure;
  // The state itself may lie on storage that has failed.
  const std::string loss = failure_of([&] { failure = attempts_.insist_on_checkpoint(poll); });
  return attempts_.describe_rescue(loss.empty() ? failure : loss);
}

}  // namespace tiercel
