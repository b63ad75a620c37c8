#include "tiercel/checkpoint/storage_wait.h"

#include <algorithm>

#include "tiercel/comm/agreement.h"
#include "tiercel/core/interruption.h"
#include "tiercel/core/outage.h"

namespace tiercel {

std::string StorageWait::retry(std::string failure, const SaveAttempt& attempt) const {
  constexpr Outage::Seconds kLongestSleep{0.1};
  Outage outage(timeout_seconds, [&](const std::string& message) {
    if (job.rank() == 0) observer.warning(message);
  });
  for (; !failure.empty(); failure = attempt()) {
    if (on_any_rank(job, is_cut_short())) return failure;
    // Clocks differ, so the first rank's counts.
    const auto wait = from_all_ranks(job, outage.wait_after(failure)).front();
    if (!wait) return failure;
    for (auto left = *wait; left.count() > 0; left -= kLongestSleep) {
      observer.progress("saving", 0);
      sleep_interruptibly(std::min(left, kLongestSleep));
      if (on_any_rank(job, is_cut_short())) return failure;
    }
  }
  outage.end();
  return {};
}

}  // namespace tiercel
