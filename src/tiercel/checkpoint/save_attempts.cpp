#include "tiercel/checkpoint/save_attempts.h"

#include <cerrno>
#include <utility>

#include "tiercel/backend/matmul_choices.h"
#include "tiercel/comm/agreement.h"
#include "tiercel/output/failure.h"

namespace tiercel {
namespace {

constexpr double kSecondsBetweenReminders = 600;

bool tells_of_full_disk(const std::string& failure) {
  return failure.find(system_message(ENOSPC)) != std::string::npos ||
         failure.find(system_message(EDQUOT)) != std::string::npos;
}

}  // namespace

SaveAttempts::SaveAttempts(const SaveParts& parts, Backend& backend, Manifest common,
                           const Companions& companions)
    : options_(parts.options),
      source_(parts.source),
      site_(parts.site),
      pacing_(parts.pacing),
      saver_(parts.saver),
      job_(parts.job),
      observer_(parts.observer),
      backend_(backend),
      companions_(companions),
      common_(std::move(common)) {}

Manifest SaveAttempts::manifest() const {
  Manifest manifest = common_;
  manifest.progress = source_.progress();
  return manifest;
}

void SaveAttempts::warn(const std::string& message) const {
  if (job_.rank() == 0) observer_.warning(message);
}

std::string SaveAttempts::begin() {
  pacing_.save_began();
  const MatmulChoices* choices = backend_.matmul_choices();
  std::string failure = restore_out();
  if (failure.empty())
    failure = saver_.begin(manifest(), choices != nullptr ? choices->text() : "");
  if (failure.empty()) source_.stream_state_to(saver_.sink());
  return failure;
}

std::string SaveAttempts::commit() {
  std::string failure = saver_.commit(companions_);
  if (!failure.empty()) return failure;
  given_up_.reset();
  pacing_.expect_save_to_take(saver_.seconds());
  observer_.saved(saver_.saved_step(), saver_.folder().path_of(saver_.saved_step()).string());
  return failure;
}

std::string SaveAttempts::try_checkpoint(const Executor::Poll& poll) {
  const int64_t step = source_.progress().step;
  if (step == 0) return {};
  // One may have ridden a step that was cut short.
  if (saver_.is_saving() && saver_.begun_step() == step) commit();
  if (saver_.is_saving()) saver_.discard();
  std::string failure = restore_out();
  if (!failure.empty() || saver_.saved_step() == step) return failure;
  if (failure = begin(); !failure.empty()) return failure;
  source_.save([](ParameterId /*parameter*/, std::span<float> /*master*/) {}, poll);
  return commit();
}

void SaveAttempts::wait_for_checkpoint(std::string failure, const Executor::Poll& poll) {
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
}

std::string SaveAttempts::insist_on_checkpoint(const Executor::Poll& poll) {
  const auto attempt = [&] { return try_checkpoint(poll); };
  return try_last_resorts(last_wait().retry(attempt(), attempt), attempt);
}

std::string SaveAttempts::try_last_resorts(const std::string& failure, const SaveAttempt& attempt) {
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

std::string SaveAttempts::restore_out() {
  std::string failure = failure_on_any_rank(job_, [&] { site_.restore(); });
  if (failure.empty()) saver_.notice_losses();
  return failure;
}

StorageWait SaveAttempts::last_wait() const {
  return {job_, observer_, options_.storage_timeout_seconds,
          [this] { return pacing_.is_too_late_to_wait(); }};
}

std::string SaveAttempts::describe_rescue(const std::string& failure) const {
  const int64_t step = source_.progress().step;
  if (step == 0) return way_on();
  if (failure.empty()) return fmt::format("Step {} is saved. {}", step, way_on());
  return fmt::format("Step {} could not be saved: {} {}", step, as_sentence(failure), way_on());
}

std::string SaveAttempts::way_on() const {
  const int64_t saved = saver_.saved_step();
  const bool names_start = !options_.checkpoints.resume_from.empty();
  if (saved == 0) {
    return names_start ? "This run has no checkpoint of its own. Run the same command again."
                       : "There is no checkpoint, so --resume starts from the beginning.";
  }
  return fmt::format("To continue{}, run the same command with --resume{}.",
                     saved == source_.progress().step ? "" : fmt::format(" from step {}", saved),
                     names_start ? " in place of --resume-from" : "");
}

}  // namespace tiercel
