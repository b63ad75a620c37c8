#pragma once

namespace tiercel {

/// A longer gap between polls means that the job was suspended, which is no peer's fault.
inline constexpr double kLongestGapSeconds = 1;

/// How long to sleep between polls, after `waited_seconds` in which nothing moved.
///
/// MPI cannot wake a sleeping thread, and a spinning one would take the core from the computation.
/// Polling every s seconds through a wait of t costs t / s wake-ups and ends it s / 2 late, and the
/// sum of the two is least when s grows as the square root of t.
double pause_seconds(double waited_seconds);

/// Asks the scheduler to run this thread as soon as it wakes, also on a core that is busy.
void make_thread_prompt();

}  // namespace tiercel
