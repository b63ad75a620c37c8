#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "tiercel/backend/cpu/blocks.h"
#include "tiercel/core/pages.h"
#include "tiercel/core/range.h"

namespace tiercel::cpu {

/// Refers to a callable without owning it, so unlike std::function it never allocates.
template <typename... Args>
class Callback {
 public:
  template <typename Callable>
  Callback(const Callable& callable)  // NOLINT(google-explicit-constructor)
      : callable_(&callable), call_([](const void* target, Args... args) {
          (*static_cast<const Callable*>(target))(args...);
        }) {}

  void operator()(Args... args) const { call_(callable_, args...); }

 private:
  const void* callable_;
  void (*call_)(const void*, Args...);
};

/// Piece `index` when `whole` is cut into pieces of `size`.
constexpr Range piece(Range whole, int64_t size, int64_t index) {
  return Range{index * size, (index + 1) * size}.shifted(whole.begin).intersect(whole);
}

/// Hands out cache-line aligned pieces of scratch memory. With no memory, it only counts them.
class Carver {
 public:
  explicit Carver(float* start = nullptr) : start_(start) {}

  float* take(int64_t words) {
    float* piece = start_ == nullptr ? nullptr : start_ + taken_words_;
    taken_words_ += round_up(words, 16);
    return piece;
  }
  int64_t taken_words() const { return taken_words_; }

 private:
  float* start_;
  int64_t taken_words_ = 0;
};

/// The back end's threads, and scratch memory for each. All work runs with denormal numbers
/// flushed to zero.
class Workers {
 public:
  explicit Workers(int threads, Arithmetic bf16_arithmetic = Arithmetic::fp32);

  int threads() const { return threads_; }
  /// How they multiply operands of this dtype.
  Arithmetic arithmetic_for(DType dtype) const {
    return dtype == DType::bf16 ? bf16_arithmetic_ : Arithmetic::fp32;
  }

  /// Makes each thread's scratch at least this many 32-bit words, forgetting what it held.
  void reserve(int64_t words);
  float* scratch(int64_t thread) const;

  /// Runs `body(task, scratch)` for each task, which may use AMX. A thread takes tasks that are
  /// `threads()` apart, so it can fetch for its next one, and then helps the others with theirs.
  void for_tasks(int64_t tasks, Callback<int64_t, float*> body) const;

  /// Cuts `items`, each of `values_each` values, into at most one part for each thread, and runs
  /// `body(range, scratch(part))`. Returns the number of parts. The cut never depends on timing,
  /// so partial sums left in the scratch add up to the same bits every time.
  int64_t for_parts(int64_t items, int64_t values_each, Callback<Range, float*> body) const;

 private:
  struct alignas(64) Queue {
    std::atomic<int64_t> next_task;
  };

  int threads_;
  Arithmetic bf16_arithmetic_;
  mutable std::vector<Queue> queues_;
  int64_t scratch_words_ = 0;
  Pages scratch_;
};

}  // namespace tiercel::cpu
