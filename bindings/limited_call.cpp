// Calls a Python function that runs a stranger's code, within limits of memory and of CPU time.
// Both are enforced below the interpreter, so they hold whichever operation spends them.

#include <unistd.h>

#include <array>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>
#include <unordered_map>

#include "bindings.h"
#include "tiercel/core/error.h"

namespace tiercel::bindings {
namespace {

/// What one thread may still take from Python's allocators.
class Allowance {
 public:
  explicit Allowance(int64_t bytes) : spare_bytes_(bytes) {}

  /// Most calls take so little in all that it does not pay to follow their blocks.
  bool overlooks(size_t bytes) {
    if (bytes > trifle_bytes_ || refuses_next_.load(std::memory_order_relaxed)) trifle_bytes_ = 0;
    if (trifle_bytes_ == 0) return false;
    trifle_bytes_ -= bytes;
    return true;
  }
  bool follows_blocks() const { return trifle_bytes_ == 0; }

  /// Whether `block`, which is null for a new one, may get this size.
  bool permits(void* block, size_t bytes) {
    const int64_t held = block != nullptr ? charge_of(block) : 0;
    const int64_t more = charge_for(std::min<size_t>(bytes, INT64_MAX / 2)) - held;
    if (more <= 0) return true;
    if (refuses_next_.load(std::memory_order_relaxed)) return !refuses_next_.exchange(false);
    if (more <= spare_bytes_) return true;
    if (!was_exceeded_.exchange(true)) spare_bytes_ += kBytesForTheError;
    return false;
  }
  void took(void* block, size_t bytes) {
    spare_bytes_ -= charge_for(bytes);
    if (bytes > kSmallBytes) large_[block] = charge_for(bytes);
  }
  void gave_back(void* block) {
    const auto found = large_.extract(block);
    spare_bytes_ += found.empty() ? kSmallBytes : found.mapped();
  }

  /// These two are for any thread.
  void refuse_next() { refuses_next_ = true; }
  bool was_exceeded() const { return was_exceeded_; }

 private:
  /// Blocks up to this size all count as this much, which spares looking up theirs.
  static constexpr int64_t kSmallBytes = 128;
  static constexpr int64_t kBytesPerEntry = 64;
  static constexpr int64_t kBytesForTheError = 1 << 20;

  static int64_t charge_for(size_t bytes) {
    return bytes > kSmallBytes ? static_cast<int64_t>(bytes) + kBytesPerEntry : kSmallBytes;
  }
  int64_t charge_of(void* block) const {
    const auto found = large_.find(block);
    return found != large_.end() ? found->second : kSmallBytes;
  }

  int64_t spare_bytes_;
  size_t trifle_bytes_ = 512 << 10;
  std::unordered_map<void*, int64_t> large_;
  std::atomic<bool> refuses_next_ = false;
  std::atomic<bool> was_exceeded_ = false;
};

/// While it lives, Python's allocators charge this thread's blocks to an allowance. The garbage
/// collector rests, since its work is the whole program's. The GIL guards the static members.
class Metering {
 public:
  explicit Metering(Allowance& allowance) {
    TIERCEL_ASSERT(allowance_ == nullptr);
    allowance_ = &allowance;
    if (threads_++ > 0) return;
    was_collecting_ = PyGC_Disable() != 0;
    for (size_t index = 0; index < kDomains.size(); ++index) {
      PyMem_GetAllocator(kDomains[index], &plain_[index]);
      PyMemAllocatorEx metered{&plain_[index], allocate, allocate_zeros, resize, release};
      PyMem_SetAllocator(kDomains[index], &metered);
    }
  }
  ~Metering() {
    allowance_ = nullptr;
    if (--threads_ > 0) return;
    for (size_t index = 0; index < kDomains.size(); ++index) {
      PyMem_SetAllocator(kDomains[index], &plain_[index]);
    }
    if (was_collecting_) PyGC_Enable();
  }
  Metering(const Metering&) = delete;
  Metering& operator=(const Metering&) = delete;

 private:
  static constexpr std::array kDomains{PYMEM_DOMAIN_MEM, PYMEM_DOMAIN_OBJ};

  template <typename Call>
  static void* charged(void* context, void* old, size_t bytes, Call call) {
    Allowance* allowance = allowance_;
    auto& plain = *static_cast<PyMemAllocatorEx*>(context);
    if (allowance == nullptr || allowance->overlooks(bytes)) return call(plain);
    void* block = allowance->permits(old, bytes) ? call(plain) : nullptr;
    if (block == nullptr) return nullptr;
    if (old != nullptr) allowance->gave_back(old);
    allowance->took(block, bytes);
    return block;
  }
  static void* allocate(void* context, size_t bytes) {
    return charged(context, nullptr, bytes, [=](auto& in) { return in.malloc(in.ctx, bytes); });
  }
  static void* allocate_zeros(void* context, size_t count, size_t size) {
    return charged(context, nullptr, count * size,
                   [=](auto& in) { return in.calloc(in.ctx, count, size); });
  }
  static void* resize(void* context, void* old, size_t bytes) {
    return charged(context, old, bytes, [=](auto& in) { return in.realloc(in.ctx, old, bytes); });
  }
  static void release(void* context, void* block) {
    Allowance* allowance = allowance_;
    if (allowance != nullptr && allowance->follows_blocks() && block != nullptr) {
      allowance->gave_back(block);
    }
    const auto* plain = static_cast<PyMemAllocatorEx*>(context);
    plain->free(plain->ctx, block);
  }

  static inline thread_local Allowance* allowance_ = nullptr;
  static inline int threads_ = 0;
  static inline bool was_collecting_ = false;
  static inline std::array<PyMemAllocatorEx, kDomains.size()> plain_{};
};

/// Stops the thread that made it, once that has computed for too long. It counts the ticks of the
/// thread's own CPU clock: waiting for a core makes none, and a jump of the clock makes one.
class CpuWatch {
 public:
  CpuWatch(double seconds, Allowance& allowance, const char* last_words)
      : ticks_left_(std::llround(seconds * kTicksPerSecond)),
        allowance_(allowance),
        last_words_(last_words) {
    const std::scoped_lock lock(mutex_);
    sigevent event{};
    event.sigev_notify = SIGEV_THREAD;
    event.sigev_notify_function = tick;
    event.sigev_value.sival_int = serial_ = static_cast<int>(next_serial_++);
    if (timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer_) != 0) {
      throw std::system_error(errno, std::generic_category(), "cannot create a timer");
    }
    watches_[serial_] = this;
    constexpr timespec kTick{0, 1'000'000'000 / kTicksPerSecond};
    constexpr itimerspec kEveryTick{kTick, kTick};
    timer_settime(timer_, 0, &kEveryTick, nullptr);
  }
  ~CpuWatch() {
    timer_delete(timer_);
    {
      const std::scoped_lock lock(mutex_);
      watches_.erase(serial_);
    }
    while (is_interrupting_) {
      const nb::gil_scoped_release released;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    if (has_run_out() || allowance_.was_exceeded()) PyThreadState_SetAsyncExc(thread_, nullptr);
  }
  CpuWatch(const CpuWatch&) = delete;
  CpuWatch& operator=(const CpuWatch&) = delete;

  bool has_run_out() const { return ticks_left_ <= 0; }

 private:
  static constexpr int64_t kTicksPerSecond = 10;
  static constexpr int64_t kTicksOfGrace = 3 * kTicksPerSecond;
  static constexpr int kExitMistake = 2;

  /// Runs on a new thread, perhaps after the watch has gone.
  static void tick(sigval value) {
    std::unique_lock lock(mutex_);
    const auto found = watches_.find(value.sival_int);
    if (found == watches_.end()) return;
    CpuWatch& watch = *found->second;
    if (--watch.ticks_left_ > 0 && !watch.allowance_.was_exceeded()) return;
    // Bytecode stops at the exception, and most of Python's own loops at a refused allocation.
    // Nothing stops the others, such as a comparison of vast lists, not even Ctrl-C.
    if (watch.ticks_left_ <= -kTicksOfGrace) {
      std::fprintf(stderr, "error: %s\n", watch.last_words_);
      _exit(kExitMistake);
    }
    watch.allowance_.refuse_next();
    if (watch.is_interrupting_.exchange(true)) return;
    lock.unlock();
    {
      const nb::gil_scoped_acquire gil;
      PyThreadState_SetAsyncExc(watch.thread_, PyExc_BaseException);
    }
    watch.is_interrupting_ = false;
  }

  static inline std::mutex mutex_;
  static inline std::map<int, CpuWatch*> watches_;
  static inline unsigned next_serial_ = 0;

  std::atomic<int64_t> ticks_left_;
  Allowance& allowance_;
  const char* last_words_;
  unsigned long thread_ = PyThread_get_thread_ident();
  int serial_ = 0;
  timer_t timer_{};
  std::atomic<bool> is_interrupting_ = false;
};

nb::object call_within(nb::handle work, double seconds, int64_t bytes, const char* last_words) {
  Allowance allowance(bytes);
  nb::object result;
  bool is_late = false;
  {
    const CpuWatch watch(seconds, allowance, last_words);
    const Metering metering(allowance);
    result = nb::steal(PyObject_CallNoArgs(work.ptr()));
    is_late = watch.has_run_out();
  }
  // Whatever the function made of the exception, it does not get away with it.
  if (is_late || allowance.was_exceeded()) {
    result.reset();
    const bool is_the_users = PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) != 0;
    if (!is_the_users) {
      PyErr_Clear();
      PyErr_SetNone(allowance.was_exceeded() ? PyExc_MemoryError : PyExc_TimeoutError);
    }
  }
  if (!result.is_valid()) throw nb::python_error();
  return result;
}

}  // namespace

void bind_limited_call(nb::module_& module) { module.def("call_within", call_within); }

}  // namespace tiercel::bindings
