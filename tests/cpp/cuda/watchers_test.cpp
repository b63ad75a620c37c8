#include <gtest/gtest.h>

#include <atomic>
#include <future>

#include "tiercel/comm/nccl/watchdog.h"
#include "tiercel/device/cuda/notifier.h"

namespace tiercel::testing {
namespace {

using namespace cuda;
using enum Watchdog::Phase;

std::string message_of(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
    return "";
  } catch (const RunError& thrown) {
    return thrown.what();
  }
}

struct IdleLinks final : Links {
  void all_gather(Axis, Tensor, Tensor, CUstream_st*) override {}
  void trade(Axis, std::span<const Trade>, CUstream_st*) override {}
  bool orders_axes() const override { return true; }
  void check_health() override {
    ++checks;
    checks.notify_all();
    if (broken) throw RunError("the link is down");
  }
  void abort() override {
    aborted = true;
    aborted.notify_all();
  }

  std::atomic<int> checks = 0;
  std::atomic<bool> broken = false;
  std::atomic<bool> aborted = false;
};

TEST(Watchdog, AbortsAStallAndNamesIt) {
  IdleLinks links;
  Watchdog watchdog(links, 0.01);
  watchdog.watch("the first", [] { return finished; });
  watchdog.watch("the second", [] { return running; });
  links.aborted.wait(false);
  EXPECT_NE(message_of(watchdog.failure()).find("the second"), std::string::npos);
}

TEST(Watchdog, ACollectiveBehindOtherWorkIsNoStallButItsLinkMayFail) {
  IdleLinks links;
  Watchdog watchdog(links, 0.01);
  watchdog.watch("a sum", [] { return queued; });
  links.checks.wait(0);
  links.checks.wait(1);
  EXPECT_FALSE(watchdog.failure());
  links.broken = true;
  links.aborted.wait(false);
  watchdog.cancel();
  EXPECT_EQ(message_of(watchdog.failure()), "the link is down");
}

TEST(Watchdog, CancellingCostsTheLinksOnlyIfSomethingIsUnfinished) {
  IdleLinks links;
  Watchdog watchdog(links, 1000);
  watchdog.watch("a sum", [] { return finished; });
  watchdog.cancel();
  EXPECT_FALSE(links.aborted || watchdog.failure());
  watchdog.watch("a sum", [] { return running; });
  watchdog.cancel();
  EXPECT_TRUE(links.aborted && watchdog.failure());
}

TEST(Notifier, ReportsInOrderAndGoesOnAfterAnError) {
  Notifier notifier;
  std::promise<void> gate;
  std::vector<std::string> reports;
  const Completion report = [&](const std::exception_ptr& error) {
    reports.push_back(message_of(error));
  };
  notifier.add([&] { gate.get_future().wait(); }, report);
  notifier.add([] { throw RunError("lost"); }, report);
  notifier.add([] {}, report);
  gate.set_value();
  notifier.drain();
  EXPECT_EQ(reports, (std::vector<std::string>{"", "lost", ""}));
}

}  // namespace
}  // namespace tiercel::testing
