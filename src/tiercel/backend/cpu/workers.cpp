#include "tiercel/backend/cpu/workers.h"

#include <omp.h>

#include <algorithm>
#include <exception>

#include "tiercel/backend/cpu/amx.h"
#include "tiercel/core/cpus.h"
#include "tiercel/core/error.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace tiercel::cpu {
namespace {

/// Fewer values than this take less time than waking another thread.
constexpr int64_t kValuesWorthAThread = 8192;

#if defined(__x86_64__)
constexpr uint64_t kFlushDenormals = 0x8040;
uint64_t float_control() { return _mm_getcsr(); }
void set_float_control(uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushDenormals = 1U << 24;
uint64_t float_control() {
  uint64_t bits = 0;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_float_control(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
constexpr uint64_t kFlushDenormals = 0;
uint64_t float_control() { return 0; }
void set_float_control(uint64_t /*bits*/) {}
#endif

/// Softmax tails and fading moments are full of denormals, which many CPUs take 100 cycles over.
class FlushedDenormals {
 public:
  FlushedDenormals() { set_float_control(before_ | kFlushDenormals); }
  ~FlushedDenormals() { set_float_control(before_); }
  FlushedDenormals(const FlushedDenormals&) = delete;
  FlushedDenormals& operator=(const FlushedDenormals&) = delete;

 private:
  uint64_t before_ = float_control();
};

/// Runs `body(thread, team size)` on a team, which OpenMP may make smaller than was asked.
void run_team(int threads, Callback<int, int> body) {
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  {
    leave_openmp_place();
    const FlushedDenormals flushed;
    try {
      body(omp_get_thread_num(), omp_get_num_threads());
    } catch (...) {
#pragma omp critical(tiercel_worker_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

Workers::Workers(int threads, Arithmetic bf16_arithmetic)
    : threads_(threads), bf16_arithmetic_(bf16_arithmetic), queues_(std::max(threads, 1)) {
  TIERCEL_ASSERT(threads >= 1);
  use_own_cpus();
}

void Workers::reserve(int64_t words) {
  if (words <= scratch_words_) return;
  const int64_t bytes_each = round_up(words * 4, kPageBytes);
  scratch_words_ = 0;
  scratch_ = Pages();
  scratch_ = Pages(bytes_each * threads_);
  scratch_words_ = bytes_each / 4;
}

float* Workers::scratch(int64_t thread) const {
  return reinterpret_cast<float*>(scratch_.data()) + thread * scratch_words_;
}

// A team is all threads or one: libgomp ends and starts threads whenever a team's size changes.
void Workers::for_tasks(int64_t tasks, Callback<int64_t, float*> body) const {
  for (int thread = 0; thread < threads_; ++thread) queues_[thread].next_task = thread;
  run_team(tasks > 1 ? threads_ : 1, [&](int thread, int /*team*/) {
    const ConfiguredTiles tiles;
    for (int turn = 0; turn < threads_; ++turn) {
      std::atomic<int64_t>& next = queues_[(thread + turn) % threads_].next_task;
      while (next < tasks) {
        if (const int64_t task = next.fetch_add(threads_); task < tasks)
          body(task, scratch(thread));
      }
    }
  });
}

int64_t Workers::for_parts(int64_t items, int64_t values_each, Callback<Range, float*> body) const {
  const int64_t worthwhile = std::min(items, items * values_each / kValuesWorthAThread);
  const int64_t parts = std::clamp<int64_t>(worthwhile, 1, threads_);
  run_team(parts > 1 ? threads_ : 1, [&](int thread, int team) {
    for (int64_t part = thread; part < parts; part += team) {
      body(even_part(items, parts, part), scratch(part));
    }
  });
  return parts;
}

}  // namespace tiercel::cpu
