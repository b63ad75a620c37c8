#include "tiercel/checkpoint/final_save.h"

#include <algorithm>

#include "tiercel/comm/agreement.h"
#include "tiercel/model/weights/save_journal.h"
#include "tiercel/model/weights/staging_folder.h"
#include "tiercel/output/failure.h"

namespace tiercel {
namespace {

/// Once the model is saved, its logs are not worth a long wait.
constexpr double kLongestWaitForLogsSeconds = 60;

enum class WeightFlaw : uint8_t { none, overflow, not_finite };

}  // namespace

FinalSave::FinalSave(const SaveParts& parts, SaveAttempts& attempts, ShardCollector& collector,
                     ModelWriter* writer, RunLogs* logs, const Executor::Poll& poll)
    : options_(parts.options),
      source_(parts.source),
      site_(parts.site),
      pacing_(parts.pacing),
      saver_(parts.saver),
      job_(parts.job),
      observer_(parts.observer),
      attempts_(attempts),
      collector_(collector),
      writer_(writer),
      logs_(logs),
      poll_(poll) {}

void FinalSave::run() {
  save_model();
  complete_output();
}

void FinalSave::save_model() {
  bool may_stop = false;
  const auto attempt = [&] {
    std::string failure = try_model();
    // A kill may follow the request, and the state is as good as the model.
    if (!failure.empty() && on_any_rank(job_, observer_.stop_request() > 0)) {
      may_stop = attempts_.try_checkpoint(poll_).empty();
    }
    return failure;
  };
  StorageWait wait = attempts_.last_wait();
  wait.is_cut_short = [&] { return may_stop || pacing_.is_too_late_to_wait(); };
  std::string failure = wait.retry(attempt(), attempt);
  if (!may_stop) failure = attempts_.try_last_resorts(failure, attempt);
  if (failure.empty()) return;
  if (writer_ != nullptr) writer_->discard();
  std::string rescued = attempts_.describe_rescue(attempts_.try_checkpoint(poll_));
  if (has_recorded_save(options_.out)) {
    rescued = "Its files are whole, and the same command with --resume moves them into place.";
  }
  throw SaveError("the model could not be saved: {} {}", as_sentence(failure), rescued);
}

std::string FinalSave::try_model() {
  const auto on_first_rank = [&](const std::function<void()>& action) {
    return failure_on_any_rank(job_, [&] {
      if (job_.rank() == 0) action();
    });
  };
  std::string failure = on_first_rank([&] {
    site_.restore();
    if (writer_->is_intact()) return;
    has_written_weights_ = false;
    writer_->start_again(attempts_.manifest().save_dtype);
  });
  if (failure.empty() && on_any_rank(job_, !has_written_weights_)) {
    failure = write_weights();
  }
  if (!failure.empty()) return failure;
  if (!has_written_weights_) return try_model();  // In a wider dtype.
  saver_.await_removals();
  return on_first_rank([&] {
    logs_->write_and_sync();
    site_.free_spare_room();
    site_.expect_no_record(false);
    publish_model();
  });
}

/// The last checkpoint shares this pass over the state.
std::string FinalSave::write_weights() {
  if (saves_end_ && saver_.saved_step() < step_) attempts_.begin();
  source_.save(std::bind_front(&ShardCollector::collect, &collector_), poll_);
  WeightFlaw flaw = WeightFlaw::none;
  std::string failure = failure_on_any_rank(job_, [&] {
    try {
      if (const std::exception_ptr error = collector_.take_failure()) std::rethrow_exception(error);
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
  if (flaw == WeightFlaw::not_finite) throw SaveError("{} {}", failure, attempts_.way_on());
  if (saver_.is_saving()) attempts_.commit();
  has_written_weights_ = failure.empty();
  if (flaw == WeightFlaw::none) return failure;

  if (attempts_.manifest().save_dtype_is_inherited) {
    attempts_.change_save_dtype(DType::bf16);
    attempts_.warn(
        "a weight has grown beyond the range of the input's fp16, so the model is saved in bf16.");
    return {};
  }
  if (writer_ != nullptr) writer_->discard();
  if (const std::string lost = attempts_.insist_on_checkpoint(poll_); !lost.empty()) {
    throw SaveError("{} {}", failure, attempts_.describe_rescue(lost));
  }
  throw SaveError(
      "{} Step {} is saved. To finish, run the same command with --resume --save-dtype bf16{}.",
      failure, step_,
      options_.checkpoints.resume_from.empty() ? "" : ", and without --resume-from");
}

/// The record arrives with the model, so a resumed run never takes its result for its input.
void FinalSave::publish_model() {
  StagingFolder& staging = writer_->staging();
  staging.write(kRecordName, format_manifest(attempts_.manifest()));
  logs_->join_save(staging);
  writer_->commit();
  logs_->commit();
}

/// The model is saved, so whatever else fails is a warning.
void FinalSave::complete_output() {
  StorageWait wait = attempts_.last_wait();
  wait.is_cut_short = [&] { return observer_.stop_request() > 0 || pacing_.is_too_late_to_wait(); };
  if (saves_end_ && saver_.saved_step() < step_) {
    const auto attempt = [&] { return attempts_.try_checkpoint(poll_); };
    const std::string failure =
        attempts_.has_given_up() ? attempt() : wait.retry(attempt(), attempt);
    if (!failure.empty()) {
      attempts_.warn("the model is saved, but not the last step's checkpoint: " +
                     as_sentence(failure));
    }
  }
  saver_.await_removals();  // No later run would come to finish them.
  const auto write_logs = [&] {
    return job_.exchange(logs_ != nullptr && logs_->is_lagging() ? logs_->write_and_sync() : "")
        .front();
  };
  wait.timeout_seconds = std::min(wait.timeout_seconds, kLongestWaitForLogsSeconds);
  if (const std::string failure = wait.retry(write_logs(), write_logs); !failure.empty()) {
    attempts_.warn("the model is saved, but metrics.jsonl or plan.json is not whole: " +
                   as_sentence(failure));
  }
}

}  // namespace tiercel
