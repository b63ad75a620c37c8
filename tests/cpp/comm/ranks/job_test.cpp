#include "tiercel/comm/job.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <thread>

#include "comm/ranks/started.h"
#include "support/expect_error.h"
#include "tiercel/comm/cores.h"
#include "tiercel/core/activity.h"
#include "tiercel/core/pages.h"
#include "tiercel/core/units.h"

namespace tiercel {
namespace {

using testing::fails_with;
using testing::started;

/// Gathers enough on Z that MPI cannot buffer it.
std::future<void> start_gather(Job& job, const Pages& memory) {
  const int64_t n = memory.size() / 4 / (job.ranks() + 1);
  const Tensor all = Tensor::dense(memory.data(), DType::f32, job.ranks() + 1, n);
  job.form_grid({1, 1, job.ranks(), 1});
  return started(job, {.kind = CollectiveKind::all_gather,
                       .axis = Axis::z,
                       .input = all.slice_rows({0, 1}),
                       .output = all.slice_rows({1, all.rows}),
                       .label = "layer 7"});
}

TEST(Job, ExchangeGivesEveryMessageByRank) {
  const auto job = join_job();
  const auto message_of = [](int rank) {
    return std::string(static_cast<size_t>(rank % 3) * 400'001, static_cast<char>(rank - 1));
  };
  const std::vector<std::string> messages = job->exchange(message_of(job->rank()));
  ASSERT_EQ(std::ssize(messages), job->ranks());
  for (int rank = 0; rank < job->ranks(); ++rank) EXPECT_TRUE(messages[rank] == message_of(rank));
  EXPECT_EQ(std::ssize(job->host_ranks()), job->ranks());
}

TEST(Job, SendsMoreThanTwoGiB) {
  const auto job = join_job();
  if (job->ranks() != 2) GTEST_SKIP() << "once is enough";
  // The same few pages, mapped again and again, stand in for that much memory.
  constexpr int64_t kWindow = 16 * kMiB;
  const Pages memory(2 * kGiB + kWindow + kPageBytes);
  const int window = memfd_create("window", 0);
  ASSERT_EQ(ftruncate(window, kWindow), 0);
  for (int64_t at = 0; at + kWindow <= memory.size(); at += kWindow) {
    ASSERT_NE(mmap(memory.data() + at, kWindow, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                   window, 0),
              MAP_FAILED);
  }
  close(window);
  if (job->rank() == 0) {
    memory.span().back() = std::byte{42};
    job->send(1, memory.span());
  } else {
    job->receive(0, memory.span());
    EXPECT_EQ(memory.span().back(), std::byte{42});
  }
}

TEST(Job, ALateRankIsWaitedForWhileItWorks) {
  join_job();  // Starting MPI may take longer than the limit below.
  const auto job = join_job({.collective_timeout_seconds = 1});
  for (int piece = 0; job->rank() == 0 && piece < 40; ++piece) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    note_progress();
  }
  EXPECT_EQ(job->exchange("late").front(), "late");
}

TEST(Job, AStalledCollectiveTimesOutAndIsNamed) {
  const int rank = join_job()->rank();
  const auto job = join_job({.collective_timeout_seconds = rank == 1 ? 1.0 : 0.0});
  if (job->rank() == 1) {
    const Pages memory(32 * kMiB);
    EXPECT_TRUE(fails_with<RunError>("rank 0 in the all-gather of \"layer 7\" on axis Z",
                                     [&] { start_gather(*job, memory).get(); }));
  } else {
    EXPECT_TRUE(fails_with<RunError>("rank 1 has failed", [&] { job->exchange(""); }));
  }
  EXPECT_EQ(job->fail(1, "").cause.rank, 1);
}

TEST(Job, OneFailureStopsAllWithItsCauseAndFreesTheirBuffers) {
  const auto job = join_job();
  const int last = job->ranks() - 1;
  if (job->rank() != last) {
    const Pages memory(32 * kMiB);
    EXPECT_THROW(start_gather(*job, memory).get(), RunError);
    EXPECT_THROW(job->throw_if_stopped(), RunError);
    EXPECT_THROW(start_gather(*job, memory).get(), RunError);
  }
  const Verdict verdict = job->rank() == last ? job->fail(2, "no disk") : job->fail(1, "stopped");
  EXPECT_EQ(verdict.cause.rank, last);
  EXPECT_EQ(verdict.cause.exit_code, 2);
  EXPECT_EQ(verdict.cause.message, "no disk");
  EXPECT_EQ(verdict.reports, job->rank() == 0);
}

TEST(Job, RanksThatFailAtOnceSettleOnOneCause) {
  Verdict verdict;
  {
    const auto job = join_job();
    verdict = job->fail(1, "from " + std::to_string(job->rank()));
  }
  const auto job = join_job();
  for (const std::string& cause : job->exchange(verdict.cause.message)) {
    EXPECT_EQ(cause, "from " + std::to_string(verdict.cause.rank));
  }
  EXPECT_EQ(verdict.reports, job->rank() == 0);
}

TEST(Job, CancelEndsWhatWasStarted) {
  const auto job = join_job();
  job->cancel();
  if (job->rank() == 0) job->throw_if_stopped();
  if (job->rank() == 0) {
    const Pages memory(32 * kMiB);
    std::future<void> gather = start_gather(*job, memory);
    job->cancel();
    EXPECT_EQ(gather.wait_for(std::chrono::seconds(0)), std::future_status::ready);
    EXPECT_TRUE(fails_with<RunError>("cancelled", [&] { gather.get(); }));
  } else {
    EXPECT_THROW(job->exchange(""), RunError);
  }
  EXPECT_EQ(job->fail(1, "").cause.rank, 0);
}

TEST(Job, RanksGetCoresOfTheirOwn) {
  const auto job = join_job();
  const OwnCores cores(*job, 0);
  cpu_set_t own;
  ASSERT_EQ(sched_getaffinity(0, sizeof(own), &own), 0);
  const std::string mask(reinterpret_cast<const char*>(&own), sizeof(own));
  const int64_t sharers = std::ranges::count(job->exchange(mask), mask);
  EXPECT_GE(CPU_COUNT(&own), cores.threads());
  EXPECT_TRUE(sharers == 1 || (sharers == job->ranks() && cores.threads() == 1));
}

}  // namespace
}  // namespace tiercel
