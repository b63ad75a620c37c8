#include "tiercel/core/activity.h"

#include <atomic>

namespace tiercel {
namespace {

using ActivityTime = std::chrono::steady_clock::time_point;

std::atomic<ActivityTime> active_until;

}  // namespace

void note_progress() { note_pause({}); }

void note_pause(std::chrono::duration<double> time) {
  const ActivityTime end =
      std::chrono::steady_clock::now() + std::chrono::duration_cast<ActivityTime::duration>(time);
  ActivityTime known = active_until;
  while (known < end && !active_until.compare_exchange_weak(known, end)) {
  }
}

bool was_active_since(ActivityTime moment) { return active_until.load() > moment; }

}  // namespace tiercel
