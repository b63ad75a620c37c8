#include <gtest/gtest.h>
#include <unistd.h>

#include "checkpoint/resumed_runs.h"

namespace tiercel::testing {
namespace {

using Stopping = ResumedRuns;

struct Mishap : std::exception {};

/// Does something to the run after its third step.
struct Interferer : Listener {
  std::function<void()> after_third_step;

  void stepped(const StepMetrics& metrics) override {
    Listener::stepped(metrics);
    if (metrics.step == 3) after_third_step();
  }
};

TEST_F(Stopping, AnObserverEndsPlanning) {
  struct : Observer {
    void progress(std::string_view phase, double /*fraction*/) override {
      if (phase == "planning") throw Mishap();
    }
    void planned(const RunPlan& /*plan*/) override { ADD_FAILURE(); }
  } observer;
  EXPECT_THROW(train(options, *make_single_process(), observer), Mishap);
}

TEST_F(Stopping, AStepThatDragsOnIsGivenUpOnAllRanks) {
  struct Impatient : Listener {
    bool asks = false;
    int stop_request() override { return asks ? SIGTERM : 0; }
  };
  options.batch_size = 1 << 20;  // Minutes of work.
  options.micro_batch = options.group = 1;
  options.grid = {1, 1, 1, 2};
  run_thread_job(2, [&](Communicator& job) {
    Impatient observer;
    observer.asks = job.rank() == 1;
    train(options, job, observer);
    EXPECT_TRUE(observer.steps.empty());
    EXPECT_EQ(observer.end.stop_request, SIGTERM);
  });
  EXPECT_EQ(checkpoints().steps(), Steps{});
}

TEST_F(Stopping, ATraceThatCannotBeWrittenEndsAlone) {
  options.trace = path() / "trace.json";
  Interferer meddler;
  meddler.after_third_step = [&] {
    const File full = File::create("/dev/full");
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      std::error_code closed;
      if (read_symlink(entry, closed) != canonical(options.trace)) continue;
      dup2(full.descriptor(), std::stoi(entry.path().filename()));
    }
  };
  train(options, *make_single_process(), meddler);
  EXPECT_TRUE(meddler.heard("The trace ends here")) << meddler.said;
  EXPECT_EQ(meddler.end.step, options.steps);
}

TEST_F(Stopping, AnObserversExceptionComesAfterACheckpoint) {
  Interferer meddler;
  meddler.after_third_step = [] { throw Mishap(); };
  EXPECT_THROW(train(options, *make_single_process(), meddler), Mishap);
  EXPECT_EQ(checkpoints().steps(), Steps{3});
  EXPECT_TRUE(meddler.heard("--resume")) << meddler.said;
  EXPECT_EQ(resume().first_step, 3);
  expect_same_as(undisturbed());
}

TEST_F(Stopping, OneRanksExceptionIsAnErrorOnAll) {
  run_thread_job(2, [&](Communicator& job) {
    Interferer meddler;
    meddler.after_third_step = [&] {
      if (job.rank() == 1) throw RunError("a mishap");
    };
    try {
      train(options, job, meddler);
      ADD_FAILURE();
    } catch (const RunError& error) {
      EXPECT_NE(std::string_view(error.what()).find("a mishap"), std::string::npos);
    }
  });
  EXPECT_EQ(resume(2).first_step, 3);
  expect_same_as(undisturbed(2));
}

TEST_F(Stopping, DataThatIsOverwrittenEndsTheRunAtACheckpoint) {
  const std::string original = content_of(options.tokens);
  write_records(path() / "other", [](int32_t record) { return record != 4; });
  std::string as_long = original;
  as_long[offsetof(TokenFileHeader, fingerprint)] ^= 1;
  const std::filesystem::path expected = undisturbed();
  for (const std::string& content : {std::string(), content_of(path() / "other"), as_long}) {
    remove_all(options.out);
    Interferer meddler;
    meddler.after_third_step = [&] { std::ofstream(options.tokens) << content; };
    EXPECT_TRUE(fails_with<RunError>("was overwritten while it was in use",
                                     [&] { train(options, *make_single_process(), meddler); }));
    std::ofstream(options.tokens) << original;
    EXPECT_EQ(resume().first_step, 3);
    expect_same_as(expected);
  }
}

TEST_F(Stopping, DataThatIsRemovedOrReplacedIsStillRead) {
  const std::filesystem::path expected = undisturbed();
  Interferer meddler;
  meddler.after_third_step = [&] {
    remove(options.tokens);
    write_records(options.tokens, [](int32_t record) { return record != 4; });
  };
  train(options, *make_single_process(), meddler);
  expect_same_as(expected);
}

}  // namespace
}  // namespace tiercel::testing
