#pragma once

#include <chrono>
#include <functional>

namespace tiercel {

inline constexpr auto kTimeBetweenPolls = std::chrono::milliseconds(100);

/// Lets a thread's caller end long work, such as planning, by throwing from `poll`. While this
/// lives, `check_interruption` on its thread calls `poll`, ten times a second at most.
class InterruptionScope {
 public:
  explicit InterruptionScope(std::function<void()> poll);
  ~InterruptionScope();
  InterruptionScope(const InterruptionScope&) = delete;
  InterruptionScope& operator=(const InterruptionScope&) = delete;

 private:
  friend void check_interruption();

  std::function<void()> poll_;
  std::chrono::steady_clock::time_point next_poll_;
  InterruptionScope* outer_;
};

/// For every loop or wait that may take over a second. It costs a reading of the clock, and does
/// nothing on a thread without a scope. Call it with no lock held.
void check_interruption();

/// Sleeps, and checks meanwhile.
void sleep_interruptibly(std::chrono::duration<double> time);

}  // namespace tiercel
