#include "tiercel/engine/checkpoint/checkpointer.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "tiercel/backend/matmul_choices.h"
#include "tiercel/comm/agreement.h"
#include "tiercel/core/folder.h"
#include "tiercel/engine/checkpoint/failure.h"
#include "tiercel/engine/checkpoint/room.h"
#include "tiercel/engine/checkpoint/state_restorer.h"
#include "tiercel/model/weights/fp16_check.h"
#include "tiercel/model/weights/staging_folder.h"

namespace tiercel {
namespace {

namespace fs = std::filesystem;

constexpr double kSecondsBetweenReminders = 600;
/// Once the model is saved, its logs are not worth a long wait.
constexpr double kLongestWaitForLogsSeconds = 60;
/// For the small files that put a model in place, beside its record.
constexpr int64_t kSpareRoomBytes = int64_t{256} * 1024;

enum class WeightFlaw : uint8_t { none, overflow, not_finite };

bool tells_of_full_disk(const std::string& failure) {
  return failure.find(system_message(ENOSPC)) != std::string::npos ||
         failure.find(system_message(EDQUOT)) != std::string::npos;
}

/// What one rank wants after a step.
struct Wishes {
  int32_t stop_request = 0;
  int32_t is_late = 0;
  int32_t is_due = 0;
};

}  // namespace

Checkpointer::Checkpointer(const TrainOptions& options, Resumption& resumption,
                           const RunFiles& files, RankTrainer& trainer, Backend& backend,
                           const RunPlan& plan, Communicator& job, Observer& observer)
    : options_(options),
      resumption_(resumption),
      files_(files),
      trainer_(trainer),
      backend_(backend),
      job_(job),
      observer_(observer),
      common_(resumption.identity()),
      site_(options.out, resumption.claim()),
      pacing_(options.checkpoints),
      saver_({options.out, options.checkpoints.keep, plan.threads, resumption.own_step()},
             resumption.claim(), job, trainer.decoder().parameters(), trainer.state()) {
  resumption.settle(plan);
  common_.save_dtype = options.save_dtype.value_or(files.weights->dtype());
  common_.save_dtype_is_inherited = !options.save_dtype;
  common_.batch_size = plan.batch_size;
  common_.grid = plan.grid;
  common_.micro_batch = plan.micro_batch;
  common_.group = plan.group;
  common_.tile_values = files.settings.model.tile_values;
  if (files.writer) {
    companions_.model_files = files.writer->companions();
    // An adapter's folder has none, and an export needs it.
    if (files.settings.model.lora) {
      const File config = File::open(options.model / "config.json");
      std::string text(config.size(), '\0');
      config.read_at(0, std::as_writable_bytes(std::span(text)));
      companions_.model_files.emplace("config.json", text_content(std::move(text)));
    }
  }
  if (pacing_.saves()) check_room(plan);
}

void Checkpointer::check_room(const RunPlan& plan) {
  const std::vector<int64_t> bytes = from_all_ranks(job_, saver_.own_bytes());
  const std::vector<int>& ranks = resumption_.claim().ranks();
  const std::optional<Checkpoint>& resumed = resumption_.checkpoint();
  RoomNeeds needs{.saves = pacing_.expected_saves(resumed ? resumed->manifest.progress.step : 0,
                                                  common_.steps, plan.step_seconds),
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

void Checkpointer::load(const Executor::Poll& poll) {
  const std::optional<Checkpoint>& checkpoint = resumption_.checkpoint();
  if (!checkpoint && options_.save_dtype == DType::f16 && !files_.settings.model.lora) {
    Fp16Check weights(*files_.weights);
    trainer_.load(weights, poll);
    return weights.require_fit();
  }
  if (!checkpoint) return trainer_.load(*files_.weights, poll);
  StateRestorer restorer(checkpoint->folder, checkpoint->manifest, trainer_.decoder().parameters(),
                         trainer_.state(), job_.rank());
  const SavedState saved{checkpoint->manifest.progress,
                         std::bind_front(&StateRestorer::read_master, &restorer),
                         std::bind_front(&StateRestorer::read_moments, &restorer)};
  trainer_.load(*files_.weights, poll, &saved);
}

void Checkpointer::start(std::string plan_json) {
  if (job_.rank() == 0) {
    failure_of([&] { sync_folder(options_.out / ".."); });  // It may be new, or not ours to read.
    // The record of the run before would hide this one's checkpoints.
    if (fs::remove(options_.out / kRecordName)) sync_folder(options_.out);
    site_.expect_no_record(true);
    site_.keep_spare_room(kSpareRoomBytes + std::ssize(format_manifest(common_)));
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
  observer_.started(trainer_.progress().step);
}

void Checkpointer::before_step() {
  if (is_due_) failure_ = begin();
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
  if (saver_.is_saving()) failure_ = commit();
}

void Checkpointer::log(const StepMetrics& metrics) {
  if (!logs_) return;
  logs_->add(metrics);
  if (logs_->write().empty() && !given_up_ && saver_.has_lost_newest()) pacing_.hasten();
}

bool Checkpointer::save_if_failed(const Executor::Poll& poll) {
  std::string failure = std::exchange(failure_, {});
  if (failure.empty() || trainer_.progress().step == common_.steps) return false;
  pacing_.step_ended();
  const auto attempt = [&] { return try_checkpoint(poll); };
  // A run that stops waits for its own checkpoint.
  const auto is_stopping = [&] { return observer_.stop_request() > 0 || pacing_.is_late(); };
  const double timeout = given_up_ ? 0 : options_.storage_timeout_seconds;
  failure = StorageWait{job_, observer_, timeout, is_stopping}.retry(failure, attempt);
  if (!on_any_rank(job_, is_stopping())) {
    failure = try_last_resorts(failure, attempt);
    if (!failure.empty() && (!given_up_ || given_up_->seconds() > kSecondsBetweenReminders)) {
      given_up_.emplace();
      warn(fmt::format(
          "a checkpoint could not be saved: {} The run goes on, and tries again whenever one is "
          "due. If it were killed now, it would lose the steps after {}.",
          as_sentence(failure), saver_.saved_step()));
    }
  }
  pacing_.pause_ended();
  return true;
}

bool Checkpointer::goes_on() {
  const int64_t step = trainer_.progress().step;
  if (!pacing_.saves() || step == common_.steps) return true;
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
  end_.step = trainer_.progress().step;
  end_.loss = trainer_.progress().loss;
  if (end_.is_paused()) {
    pause(poll);
  } else {
    // So that a run which was worth saving can be made longer.
    const bool saves_end = pacing_.saves() && (pacing_.is_chosen() || saver_.saved_step() > 0);
    save_model(collector, saves_end, poll);
    complete_output(saves_end, poll);
  }
  observer_.ended(end_);
}

void Checkpointer::pause(const Executor::Poll& poll) {
  if (const std::string failure = insist_on_checkpoint(poll); !failure.empty()) {
    throw RunError("the run stopped after step {}, and could not save it: {} {}", end_.step,
                   as_sentence(failure), way_on());
  }
  if (job_.rank() != 0) return;
  logs_->write();
  observer_.note(fmt::format("Stopped after step {} of {}{}. {}", end_.step, common_.steps,
                             end_.stop_request > 0 ? "" : ", ahead of the time limit", way_on()));
}

std::string Checkpointer::rescue(const Executor::Poll& poll) {
  std::string failure;
  // The state itself may lie on storage that has failed.
  const std::string loss = failure_of([&] { failure = insist_on_checkpoint(poll); });
  return describe_rescue(loss.empty() ? failure : loss);
}

std::string Checkpointer::describe_rescue(const std::string& failure) const {
  const int64_t step = trainer_.progress().step;
  if (step == 0) return way_on();
  if (failure.empty()) return fmt::format("Step {} is saved. {}", step, way_on());
  return fmt::format("Step {} could not be saved: {} {}", step, as_sentence(failure), way_on());
}

std::string Checkpointer::way_on() const {
  const int64_t saved = saver_.saved_step();
  const bool names_start = !options_.checkpoints.resume_from.empty();
  if (saved == 0) {
    return names_start ? "This run has no checkpoint of its own. Run the same command again."
                       : "There is no checkpoint, so --resume starts from the beginning.";
  }
  return fmt::format("To continue{}, run the same command with --resume{}.",
                     saved == trainer_.progress().step ? "" : fmt::format(" from step {}", saved),
                     names_start ? " in place of --resume-from" : "");
}

void Checkpointer::save_model(ShardCollector& collector, bool saves_end,
                              const Executor::Poll& poll) {
  bool may_stop = false;
  const auto attempt = [&] {
    std::string failure = try_model(collector, saves_end, poll);
    // A kill may follow the request, and the state is as good as the model.
    if (!failure.empty() && on_any_rank(job_, observer_.stop_request() > 0)) {
      may_stop = try_checkpoint(poll).empty();
    }
    return failure;
  };
  StorageWait wait = last_wait();
  wait.is_cut_short = [&] { return may_stop || pacing_.is_too_late_to_wait(); };
  std::string failure = wait.retry(attempt(), attempt);
  if (!may_stop) failure = try_last_resorts(failure, attempt);
  if (failure.empty()) return;
  if (files_.writer) files_.writer->discard();
  std::string rescued = describe_rescue(try_checkpoint(poll));
  if (has_recorded_save(options_.out)) {
    rescued = "Its files are whole, and the same command with --resume moves them into place.";
  }
  throw RunError("the model could not be saved: {} {}", as_sentence(failure), rescued);
}

std::string Checkpointer::try_model(ShardCollector& collector, bool saves_end,
                                    const Executor::Poll& poll) {
  const auto on_first_rank = [&](const std::function<void()>& action) {
    return failure_on_any_rank(job_, [&] {
      if (job_.rank() == 0) action();
    });
  };
  std::string failure = on_first_rank([&] {
    site_.restore();
    if (files_.writer->is_intact()) return;
    has_written_weights_ = false;
    files_.writer->start_again(common_.save_dtype);
  });
  if (failure.empty() && on_any_rank(job_, !has_written_weights_)) {
    failure = write_weights(collector, saves_end, poll);
  }
  if (!failure.empty()) return failure;
  if (!has_written_weights_) return try_model(collector, saves_end, poll);  // In a wider dtype.
  saver_.await_removals();
  return on_first_rank([&] {
    logs_->write_and_sync();
    site_.free_spare_room();
    site_.expect_no_record(false);
    publish_model();
  });
}

/// The last checkpoint shares this pass over the state.
std::string Checkpointer::write_weights(ShardCollector& collector, bool saves_end,
                                        const Executor::Poll& poll) {
  if (saves_end && saver_.saved_step() < end_.step) begin();
  trainer_.save(std::bind_front(&ShardCollector::collect, &collector), poll);
  WeightFlaw flaw = WeightFlaw::none;
  std::string failure = failure_on_any_rank(job_, [&] {
    try {
      if (const std::exception_ptr error = collector.take_failure()) std::rethrow_exception(error);
    } catch (const WeightOverflow&) {
      flaw = WeightFlaw::overflow;
      throw;
    } catch (const WeightNotFinite&) {
      flaw = WeightFlaw::not_finite;
      throw;
    }
  });
  flaw = from_all_ranks(job_, flaw).front();
  // Such weights must not push the last good ones out.
  if (flaw == WeightFlaw::not_finite) throw RunError("{} {}", failure, way_on());
  if (saver_.is_saving()) commit();
  has_written_weights_ = failure.empty();
  if (flaw == WeightFlaw::none) return failure;

  if (common_.save_dtype_is_inherited) {
    common_.save_dtype = DType::bf16;
    warn("a weight has grown beyond the range of the input's fp16, so the model is saved in bf16.");
    return {};
  }
  if (files_.writer) files_.writer->discard();
  if (const std::string lost = insist_on_checkpoint(poll); !lost.empty()) {
    throw RunError("{} {}", failure, describe_rescue(lost));
  }
  throw RunError(
      "{} Step {} is saved. To finish, run the same command with --resume --save-dtype bf16{}.",
      failure, end_.step,
      options_.checkpoints.resume_from.empty() ? "" : ", and without --resume-from");
}

/// The model is saved, so whatever else fails is a warning.
void Checkpointer::complete_output(bool saves_end, const Executor::Poll& poll) {
  StorageWait wait = last_wait();
  wait.is_cut_short = [&] { return observer_.stop_request() > 0 || pacing_.is_too_late_to_wait(); };
  if (saves_end && saver_.saved_step() < end_.step) {
    const auto attempt = [&] { return try_checkpoint(poll); };
    const std::string failure = given_up_ ? attempt() : wait.retry(attempt(), attempt);
    if (!failure.empty()) {
      warn("the model is saved, but not the last step's checkpoint: " + as_sentence(failure));
    }
  }
  saver_.await_removals();  // No later run would come to finish them.
  const auto write_logs = [&] {
    return job_.exchange(logs_ && logs_->is_lagging() ? logs_->write_and_sync() : "").front();
  };
  wait.timeout_seconds = std::min(wait.timeout_seconds, kLongestWaitForLogsSeconds);
  if (const std::string failure = wait.retry(write_logs(), write_logs); !failure.empty()) {
    warn("the model is saved, but metrics.jsonl or plan.json is not whole: " +
         as_sentence(failure));
  }
}

/// The record arrives with the model, so a resumed run never takes its result for its input.
void Checkpointer::publish_model() {
  StagingFolder& staging = files_.writer->staging();
  staging.write(kRecordName, format_manifest(manifest()));
  logs_->join_save(staging);
  files_.writer->commit();
  logs_->commit();
}

Manifest Checkpointer::manifest() const {
  Manifest manifest = common_;
  manifest.progress = trainer_.progress();
  return manifest;
}

void Checkpointer::warn(const std::string& message) const {
  if (job_.rank() == 0) observer_.warning(message);
}

/// For a save after which the state is gone. It gets the whole time, whatever came before.
StorageWait Checkpointer::last_wait() const {
  return {job_, observer_, options_.storage_timeout_seconds,
          [this] { return pacing_.is_too_late_to_wait(); }};
}

std::string Checkpointer::restore_out() {
  std::string failure = failure_on_any_rank(job_, [&] { site_.restore(); });
  if (failure.empty()) saver_.notice_losses();
  return failure;
}

std::string Checkpointer::begin() {
  pacing_.save_began();
  const MatmulChoices* choices = backend_.matmul_choices();
  std::string failure = restore_out();
  if (failure.empty())
    failure = saver_.begin(manifest(), choices != nullptr ? choices->text() : "");
  if (failure.empty()) trainer_.stream_state_to(saver_.sink());
  return failure;
}

std::string Checkpointer::commit() {
  std::string failure = saver_.commit(companions_);
  if (!failure.empty()) return failure;
  given_up_.reset();
  pacing_.expect_save_to_take(saver_.seconds());
  observer_.saved(saver_.saved_step(), saver_.folder().path_of(saver_.saved_step()).string());
  return failure;
}

/// Of the step that has ended last.
std::string Checkpointer::try_checkpoint(const Executor::Poll& poll) {
  const int64_t step = trainer_.progress().step;
  if (step == 0) return {};
  // One may have ridden a step that was cut short.
  if (saver_.is_saving() && saver_.begun_step() == step) commit();
  if (saver_.is_saving()) saver_.discard();
  std::string failure = restore_out();
  if (!failure.empty() || saver_.saved_step() == step) return failure;
  if (failure = begin(); !failure.empty()) return failure;
  trainer_.save([](ParameterId /*parameter*/, std::span<float> /*master*/) {}, poll);
  return commit();
}

std::string Checkpointer::insist_on_checkpoint(const Executor::Poll& poll) {
  const auto attempt = [&] { return try_checkpoint(poll); };
  return try_last_resorts(last_wait().retry(attempt(), attempt), attempt);
}

/// What would be rash while the storage may yet come back by itself.
std::string Checkpointer::try_last_resorts(const std::string& failure, const SaveAttempt& attempt) {
  if (failure.empty()) return failure;
  std::error_code absent;
  const bool lacks_out = on_any_rank(job_, !is_directory(options_.out, absent));
  if (lacks_out) site_.allow_new_parents();
  const bool has_made_room = tells_of_full_disk(failure) && saver_.remove_older();
  if (has_made_room) {
    warn(fmt::format("the checkpoints before step {} are removed to make room.",
                     saver_.saved_step()));
  }
  return lacks_out || has_made_room ? attempt() : failure;
}

}  // namespace tiercel
