#include "tiercel/core/outage.h"

#include <algorithm>

#include "tiercel/core/activity.h"
#include "tiercel/core/units.h"

namespace tiercel {
namespace {

constexpr double kShortestWaitSeconds = 0.005;
constexpr double kLongestWaitSeconds = 5;

}  // namespace

std::optional<Outage::Seconds> Outage::wait_after(std::string_view cause) {
  if (timeout_seconds_ <= 0) return std::nullopt;
  if (!began_) {
    began_.emplace();
    warn_(fmt::format("{} The run pauses, and tries again for {} (--storage-timeout).",
                      as_sentence(std::string(cause)), format_seconds(timeout_seconds_)));
  }
  const double seconds = began_->seconds();
  if (seconds >= timeout_seconds_) return std::nullopt;
  // So the pause outlasts its cause by a half at most.
  const double wait = std::clamp(seconds / 2, kShortestWaitSeconds, kLongestWaitSeconds);
  note_pause(Seconds(wait));
  return Seconds(std::min(wait, timeout_seconds_ - seconds));
}

void Outage::end() {
  if (!began_) return;
  warn_(fmt::format("the storage works again after {}, and the run goes on.",
                    format_seconds(began_->seconds())));
  began_.reset();
}

}  // namespace tiercel
