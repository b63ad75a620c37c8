#pragma once

#include <csignal>

#include "support/expect_error.h"
#include "support/thread_job.h"
#include "support/tiny_job.h"
#include "tiercel/output/checkpoint_folder.h"

namespace tiercel::testing {

/// Keeps what a run tells, and asks it to stop after a step.
struct Listener : Observer {
  int64_t stop_after = -1;
  RunPlan plan;
  int64_t first_step = -1;
  std::vector<StepMetrics> steps;
  std::string said;
  RunEnd end;

  void warning(const std::string& message) override { said += message + '\n'; }
  void note(const std::string& message) override { said += message + '\n'; }
  void planned(const RunPlan& given) override { plan = given; }
  void started(int64_t step) override { first_step = step; }
  void stepped(const StepMetrics& metrics) override { steps.push_back(metrics); }
  int stop_request() override {
    return !steps.empty() && steps.back().step == stop_after ? SIGTERM : 0;
  }
  void ended(const RunEnd& given) override { end = given; }

  bool heard(std::string_view words) const { return said.find(words) != std::string::npos; }
};

class ResumedRuns : public ::testing::Test, protected TinyJob {
 protected:
  /// Only the last rank is asked to stop. Returns what the first heard, or throws its error.
  static Listener run(const TrainOptions& given, int64_t stop_after = -1, int ranks = 1,
                      bool shared_out = true) {
    std::vector<Listener> listeners(ranks);
    std::vector<std::exception_ptr> errors(ranks);
    listeners.back().stop_after = stop_after;
    run_thread_job(ranks, [&](Communicator& job) {
      TrainOptions own = given;
      if (!shared_out && job.rank() > 0) own.out += "-elsewhere";
      try {
        train(own, job, listeners[job.rank()]);
      } catch (...) {
        errors[job.rank()] = std::current_exception();
      }
    });
    if (errors.front()) std::rethrow_exception(errors.front());
    return listeners.front();
  }

  Listener resume(int ranks = 1) {
    options.checkpoints.resume = true;
    return run(options, -1, ranks);
  }

  /// Runs the options without a break, in a folder of their own.
  std::filesystem::path undisturbed(int ranks = 1) const {
    TrainOptions plain = options;
    plain.out = path() / "undisturbed";
    plain.overwrite = true;
    plain.checkpoints = {.every_steps = 0};
    run(plain, -1, ranks);
    return plain.out;
  }

  static std::string model_in(const std::filesystem::path& out) {
    return content_of(out / "model.safetensors") + content_of(out / "adapter_model.safetensors");
  }

  void expect_same_as(const std::filesystem::path& expected) const {
    EXPECT_FALSE(model_in(expected).empty());
    EXPECT_TRUE(model_in(options.out) == model_in(expected));
    EXPECT_EQ(figures_in(options.out), figures_in(expected));
  }

  CheckpointFolder checkpoints() const { return CheckpointFolder(options.out); }
};

using Steps = std::vector<int64_t>;

}  // namespace tiercel::testing
