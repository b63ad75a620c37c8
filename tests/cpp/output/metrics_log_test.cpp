#include "tiercel/output/metrics_log.h"

#include <gtest/gtest.h>

#include "support/tiny_job.h"
#include "tiercel/core/content.h"

namespace tiercel::testing {
namespace {

TEST(MetricsLog, HasEveryLineOnceWhereverTheyLie) {
  const TempFolder folder;
  const std::filesystem::path file = folder.path() / "metrics.jsonl";
  MetricsLog log(folder.path(), [](const std::string& message) { ADD_FAILURE() << message; });
  // Enough that some are synced and some are in memory, and the last are never written.
  for (int64_t step = 1; step <= 1000; ++step) {
    log.add({.step = step});
    if (step % 400 == 0) remove(file);
    if (step <= 900) log.write();
  }
  EXPECT_EQ(figures_in(folder.path()).size(), 900U);
  write_file(folder.path() / "copy", log.content());
  log.write();
  EXPECT_TRUE(content_of(folder.path() / "copy") == content_of(file));
  const std::vector<std::string> lines = figures_in(folder.path());
  ASSERT_EQ(lines.size(), 1000U);
  for (size_t i = 0; i < lines.size(); ++i) {
    ASSERT_TRUE(lines[i].starts_with(fmt::format("{{\"step\":{},", i + 1))) << lines[i];
  }
}

TEST(MetricsLog, HasTheRoutersFiguresOnlyForExperts) {
  const TempFolder folder;
  MetricsLog log(folder.path(), [](const std::string& message) { ADD_FAILURE() << message; });
  log.add({.step = 1});
  log.add({.step = 2, .routers = RouterMetrics{.loss = 2.5, .busiest = 1.75, .unused = 0.125}});
  log.write();
  const std::string lines = content_of(folder.path() / "metrics.jsonl");
  EXPECT_GT(lines.find("router_loss"), lines.find('\n'));
  EXPECT_TRUE(lines.ends_with(R"("router_loss":2.5,"busiest_expert":1.75,"unused_experts":0.125})"
                              "\n"))
      << lines;
}

}  // namespace
}  // namespace tiercel::testing
