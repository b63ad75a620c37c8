#include "faults/attempt.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <thread>

#include "support/watched_thread_job.h"
#include "tiercel/engine/train.h"
#include "tiercel/store/s3/settings.h"

namespace tiercel::testing {
namespace {

namespace fs = std::filesystem;

constexpr int kHangSeconds = 120;
const JobOptions kShortLimits{.collective_timeout_seconds = 0.4, .peer_timeout_seconds = 0.3};

const char* setting(const char* name) {
  return std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
}

void sleep_seconds(double seconds) {
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

fs::path away(const fs::path& root) { return root / "away"; }

/// Like the exceptions of Python, it is no `runtime_error`.
struct Interrupted : std::exception {
  const char* what() const noexcept override { return "interrupted"; }
};

/// The process of one attempt.
class Child {
 public:
  Child(const TrainOptions& options, const Scenario& scenario, fs::path root, Trail& trail,
        int64_t stop_after)
      : options_(options),
        scenario_(scenario),
        root_(std::move(root)),
        trail_(trail),
        stop_after_(stop_after) {}

  [[noreturn]] void run() {
    alarm(kHangSeconds);
    if (scenario_.spills) setenv("TIERCEL_ARENA", "smallest", 1);  // NOLINT(concurrency-mt-unsafe)
    if (scenario_.event == Event::credentials_expire) provide_credentials();
    Fault fault = scenario_.fault;
    fault.folder = root_ / fault.folder;
    fault.action = [this] { happen(); };
    inject(fault, options_.out.string() + "/", trail_.counts);
    enter(Stage::planning);

    const bool is_meant = fault.first_call != kForEver;
    if (const int ranks = Grid{options_.grid.value()}.ranks(); ranks > 1) {
      run_watched_thread_job(ranks,
                             is_meant && scenario_.stops_rank() ? kShortLimits : JobOptions{},
                             std::bind_front(&Child::run_as_rank, this));
    } else if (const std::string error = run_on(*make_single_process(), {}); !error.empty()) {
      fail(error);
    }
    if (fault.kind == FaultKind::power_cut && is_meant) cut_power();
    _exit(0);
  }

 private:
  class Witness;

  void enter(Stage stage) const {
    set_armed(scenario_.first_stage <= stage && stage <= scenario_.last_stage);
  }

  /// Returns its error, or nothing.
  std::string run_on(Communicator& job, const FallSilent& fall_silent);

  void run_as_rank(Job& job, const FallSilent& fall_silent) {
    const std::string error = run_on(job, fall_silent);
    if (error.empty()) return;
    // The job would wait for seconds to hear from a rank that has stopped.
    if (scenario_.stops_rank()) fail(error);
    if (const Verdict verdict = job.fail(1, error); verdict.reports) fail(verdict.cause.message);
  }

  [[noreturn]] void fail(const std::string& error) const {
    if (!trail_.failed.exchange(true)) error.copy(trail_.error.data(), trail_.error.size() - 1);
    _exit(1);
  }

  /// No other call on a file is under way meanwhile.
  void happen() {
    if (scenario_.signals() || scenario_.stops_rank()) {
      has_arrived_ = true;
      sleep_seconds(scenario_.stall_seconds);
    } else if (scenario_.event == Event::out_deleted) {
      trail_.event_took_effect = true;
      trail_.lost_model = exists(options_.out / "config.json");
      for (std::error_code filled; exists(options_.out);) remove_all(options_.out, filled);
    } else if (scenario_.event == Event::out_away) {
      trail_.event_took_effect = true;
      rename(root_ / kOutDisk, away(root_));
      std::thread([this] {
        sleep_seconds(scenario_.fault.seconds);
        rename(away(root_), root_ / kOutDisk);  // Fails if the run has made a folder in its place.
      }).detach();
    } else if (scenario_.event == Event::credentials_expire) {
      S3Credentials expired = valid_;
      expired.secret_access_key += "-expired";
      keyring_->renew(expired);
    } else if (scenario_.event == Event::s3_restart) {
      kill(std::stoi(setting("TIERCEL_TEST_S3_KEEPER")), SIGUSR1);
      sleep_seconds(0.1);
    }
  }

  /// Plays the part of Python's thread, which fetches new ones when the store has refused some.
  void provide_credentials() {
    const S3Settings settings = connect_to_bucket(fs::path(setting("TIERCEL_TEST_S3")).filename());
    keyring_ = settings.keyring;
    valid_ = keyring_->credentials();
    set_s3_connector([settings](const std::string&, const std::string&) { return settings; });
    std::array<int, 2> refusals{};
    TIERCEL_ASSERT(pipe(refusals.data()) == 0 && fcntl(refusals[1], F_SETFL, O_NONBLOCK) == 0);
    keyring_->report_refusals_to(refusals[1]);
    std::thread([this, refusals] {
      char refusal = 0;
      TIERCEL_ASSERT(read(refusals[0], &refusal, 1) == 1);
      trail_.event_took_effect = true;
      sleep_seconds(scenario_.fault.seconds);
      if (scenario_.fault.calls != kForEver) keyring_->renew(valid_);
    }).detach();
  }

  const TrainOptions& options_;
  const Scenario& scenario_;
  fs::path root_;
  Trail& trail_;
  int64_t stop_after_;
  std::atomic<bool> has_arrived_ = false;  ///< The signal, or the moment for a rank to stop.
  std::shared_ptr<S3Keyring> keyring_;
  S3Credentials valid_;
};

/// Follows one rank, and brings it the signals. TIERCEL_FAULT_TALK makes it print what it is told.
class Child::Witness : public Observer {
 public:
  Witness(Child& child, int rank, FallSilent fall_silent)
      : child_(child), rank_(rank), fall_silent_(std::move(fall_silent)) {}

  void warning(const std::string& message) override {
    const auto says = [&](const char* words) { return message.find(words) != std::string::npos; };
    if (says("is damaged")) trail_.saw_damage = true;
    if (says("The run pauses")) trail_.paused = true;
    if (scenario_.event == Event::s3_restart && says("s3://")) trail_.event_took_effect = true;
    tell(message);
  }
  void note(const std::string& message) override { tell(message); }
  void planned(const RunPlan& /*plan*/) override {
    tell("planned");
    enter(Stage::loading);
  }
  void progress(std::string_view phase, double /*fraction*/) override { was_called(phase); }
  void started(int64_t step) override {
    has_started_ = true;
    if (rank_ == 0) trail_.first_step = step;
    enter(Stage::training);
    tell("started");
  }
  void stepped(const StepMetrics& metrics) override {
    step_ = metrics.step;
    if (rank_ == 0) trail_.last_step = step_;
    if (is_signalled_ && ++steps_after_signal_ > trail_.steps_after_signal) {
      trail_.steps_after_signal = steps_after_signal_;
    }
    tell(fmt::format("step {}", step_));
    if (step_ == child_.options_.steps) enter(Stage::saving);
  }
  void evaluated(const Evaluation& /*evaluation*/) override { tell("evaluated"); }
  void saved(int64_t step, const std::string& folder) override {
    trail_.saved_step = step;
    tell("saved " + folder);
  }
  int stop_request() override {
    was_called();
    const bool asks = is_signalled_ && scenario_.event == Event::signal;
    return asks || step_ == child_.stop_after_ ? SIGTERM : 0;
  }
  void ended(const RunEnd& end) override {
    if (end.is_paused()) trail_.stopped = true;
    tell("ended");
  }

 private:
  void enter(Stage stage) const {
    if (rank_ == std::max(scenario_.victim, 0)) child_.enter(stage);
  }

  void tell(const std::string& news) {
    static const bool talks = setting("TIERCEL_FAULT_TALK") != nullptr;
    if (talks) std::cerr << fmt::format("rank {}: {}\n", rank_, news);
    was_called();
  }

  void was_called(std::string_view phase = {}) {
    if (!scenario_.signals() && !scenario_.stops_rank()) return;
    if (is_signalled_ || (scenario_.victim >= 0 && scenario_.victim != rank_)) return;
    if (!child_.has_arrived_) pass_call_on(child_.root_ / "observer");
    if (!child_.has_arrived_) return;
    if (scenario_.phase.empty() || scenario_.phase == phase) trail_.event_took_effect = true;
    if (scenario_.event == Event::rank_silent) fall_silent_();
    while (scenario_.stops_rank()) pause();
    is_signalled_ = true;
    if (scenario_.event == Event::observer_error) throw std::runtime_error("interrupted");
    if (!has_started_) throw Interrupted();
  }

  Child& child_;
  const Scenario& scenario_ = child_.scenario_;
  Trail& trail_ = child_.trail_;
  int rank_;
  FallSilent fall_silent_;
  int64_t step_ = 0;
  int64_t steps_after_signal_ = 0;
  bool has_started_ = false;
  bool is_signalled_ = false;
};

std::string Child::run_on(Communicator& job, const FallSilent& fall_silent) {
  Witness witness(*this, job.rank(), fall_silent);
  try {
    train(options_, job, witness);
    job.exchange({});  // Ranks leave together, so that all hear of a last failure.
    return {};
  } catch (const std::runtime_error& error) {
    return error.what();
  } catch (const Interrupted& error) {
    return error.what();
  }
}

}  // namespace

int attempt_run(const TrainOptions& options, const Scenario& scenario, const fs::path& root,
                Trail& trail, int64_t stop_after) {
  new (&trail) Trail;
  const pid_t child = fork();
  if (child == 0) Child(options, scenario, root, trail, stop_after).run();
  int status = 0;
  waitpid(child, &status, 0);
  if (exists(away(root))) {
    remove_all(root / kOutDisk);
    rename(away(root), root / kOutDisk);
  }
  return status;
}

}  // namespace tiercel::testing
