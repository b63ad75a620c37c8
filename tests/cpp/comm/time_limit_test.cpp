#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <chrono>
#include <latch>
#include <thread>

#include "support/watched_thread_job.h"
#include "tiercel/core/interruption.h"
#include "tiercel/core/outage.h"

namespace tiercel {
namespace {

using testing::FallSilent;
using testing::run_watched_thread_job;

JobOptions impatient() { return {.collective_timeout_seconds = 1}; }

/// Rank `stuck` does `get_stuck` and stays there until all others have given up `wait`.
/// Returns the cause that they settle on.
std::string cause_when_stuck(int ranks, int stuck, const JobOptions& options,
                             const std::function<void(Job&, const FallSilent&)>& get_stuck,
                             const std::function<void(Job&)>& wait) {
  std::latch given_up(ranks - 1);
  std::string cause;
  run_watched_thread_job(ranks, options, [&](Job& job, const FallSilent& fall_silent) {
    std::string message;
    job.exchange("");
    if (job.rank() == stuck) {
      get_stuck(job, fall_silent);
      given_up.wait();
    } else {
      try {
        job.enter_stage("saving");
        wait(job);
      } catch (const RunError& error) {
        message = error.what();
      }
      given_up.count_down();
    }
    const Verdict verdict = job.fail(1, message);
    if (job.rank() == 0) cause = verdict.cause.message;
  });
  return cause;
}

void start_loading(Job& job, const FallSilent& /*fall_silent*/) { job.enter_stage("loading"); }

TEST(TimeLimit, AnExchangeNamesTheStuckRankAndItsStageThroughThoseThatWaitForIt) {
  const std::string cause =
      cause_when_stuck(5, 3, impatient(), start_loading, [](Job& job) { job.exchange(""); });
  EXPECT_TRUE(cause.starts_with("timed out after 1 s of waiting for rank")) << cause;
  EXPECT_NE(cause.find("Rank 3 has made no progress while loading"), std::string::npos) << cause;
}

TEST(TimeLimit, EndsAReceive) {
  std::array<std::byte, 8> bytes{};
  const std::string cause =
      cause_when_stuck(2, 1, impatient(), start_loading, [&](Job& job) { job.receive(1, bytes); });
  EXPECT_NE(cause.find("rank 1 in an exchange. Rank 1 has made no"), std::string::npos) << cause;
}

TEST(TimeLimit, RanksThatWaitForEachOtherDoNotKeepEachOtherAlive) {
  run_watched_thread_job(3, impatient(), [](Job& job, const FallSilent& /*fall_silent*/) {
    std::array<std::byte, 8> bytes{};
    std::string message;
    try {
      job.receive((job.rank() + 1) % job.ranks(), bytes);
    } catch (const RunError& error) {
      message = error.what();
    }
    const std::string cause = job.fail(1, message).cause.message;
    EXPECT_NE(cause.find("All ranks wait for each other"), std::string::npos) << cause;
  });
}

TEST(TimeLimit, ASilentRankIsNamed) {
  const std::string cause = cause_when_stuck(
      2, 1, {.peer_timeout_seconds = 1},
      [](Job& /*job*/, const FallSilent& fall_silent) { fall_silent(); },
      [](Job& job) { job.exchange(""); });
  EXPECT_TRUE(cause.starts_with("rank 1 has given no sign of life for 1 s while saving")) << cause;
}

TEST(TimeLimit, APauseForStorageMayOutlastIt) {
  run_watched_thread_job(3, impatient(), [](Job& job, const FallSilent& /*fall_silent*/) {
    if (job.rank() == 1) {
      Outage outage(2.5, [](const std::string& /*warning*/) {});
      while (const auto wait = outage.wait_after("full")) std::this_thread::sleep_for(*wait);
      EXPECT_TRUE(job.has_advanced_within(1));
    }
    EXPECT_NO_THROW(job.exchange(""));
  });
}

TEST(TimeLimit, TheProgramIsCalledWhileItWaits) {
  std::atomic<bool> was_called = false;
  const JobOptions options{.while_waiting = [&] { was_called = true; }};
  run_watched_thread_job(2, options, [&](Job& job, const FallSilent& /*fall_silent*/) {
    if (job.rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(500));
    job.exchange("");
  });
  EXPECT_TRUE(was_called);
}

TEST(TimeLimit, AWaitCanBeInterrupted) {
  const std::string cause = cause_when_stuck(2, 1, {}, start_loading, [](Job& job) {
    const InterruptionScope signals([] { throw RunError("a signal"); });
    job.exchange("");
  });
  EXPECT_EQ(cause, "a signal");
}

}  // namespace
}  // namespace tiercel
