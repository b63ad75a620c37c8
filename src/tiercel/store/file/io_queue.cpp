#include "tiercel/store/file/io_queue.h"

#include <fcntl.h>
#include <liburing.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <thread>

#include "tiercel/core/pages.h"
#include "tiercel/core/thread_pool.h"

namespace tiercel {
namespace {

constexpr int kThreads = 4;

std::exception_ptr system_failure(int error_number) {
  const bool is_full = error_number == ENOSPC || error_number == EDQUOT;
  return PathFailure{.cause = system_message(error_number),
                     .remedy = is_full ? "Free some space." : "Check the disk and its mount.",
                     .may_pass = error_number != EFBIG}
      .as_error();
}

/// Moves what follows the first `moved` bytes. Going on after a short transfer brings out its
/// cause.
std::exception_ptr transfer_rest(int descriptor, const IoRequest& request, int64_t moved) {
  const bool reading = request.direction == Direction::kRead;
  while (moved < request.place.bytes) {
    std::byte* const data = request.data + moved;
    const int64_t bytes = request.place.bytes - moved;
    const int64_t offset = request.place.address + moved;
    const ssize_t result =
        reading ? pread(descriptor, data, bytes, offset) : pwrite(descriptor, data, bytes, offset);
    if (result < 0 && errno == EINTR) continue;
    if (result < 0) return system_failure(errno);
    if (result == 0 && !reading) return system_failure(ENOSPC);
    if (result == 0)
      return PathFailure{.cause = "its file was cut short", .may_pass = false}.as_error();
    moved += result;
  }
  return nullptr;
}

class RingQueue final : public IoQueue {
 public:
  /// Takes over a ring that is set up.
  RingQueue(int descriptor, const io_uring& ring)
      : descriptor_(descriptor), ring_(ring), reaper_([this] { reap(); }) {}

  ~RingQueue() override {
    push(nullptr);
    reaper_.join();
    io_uring_queue_exit(&ring_);
  }

  void submit(IoRequest request) override { push(new IoRequest(std::move(request))); }

 private:
  /// The ring owns a request until it is reaped. Null ends the reaper.
  void push(IoRequest* request) {
    const std::lock_guard lock(mutex_);
    io_uring_sqe* const entry = io_uring_get_sqe(&ring_);
    if (request == nullptr) {
      io_uring_prep_nop(entry);
    } else {
      io_uring_prep_rw(request->direction == Direction::kRead ? IORING_OP_READ : IORING_OP_WRITE,
                       entry, descriptor_, request->data, request->place.bytes,
                       request->place.address);
    }
    io_uring_sqe_set_data(entry, request);
    // The kernel refuses an entry only while it is short of memory.
    while (io_uring_submit(&ring_) < 1) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }

  void reap() {
    for (;;) {
      io_uring_cqe* entry = nullptr;
      if (io_uring_wait_cqe(&ring_, &entry) != 0) continue;  // Interrupted by a signal.
      const std::unique_ptr<IoRequest> request(
          static_cast<IoRequest*>(io_uring_cqe_get_data(entry)));
      const int moved = std::max(entry->res, 0);
      io_uring_cqe_seen(&ring_, entry);
      if (!request) return;
      // The hand-over through the kernel is one that the C++ memory model does not see.
      { const std::lock_guard lock(mutex_); }
      request->done(transfer_rest(descriptor_, *request, moved));
    }
  }

  const int descriptor_;
  std::mutex mutex_;
  io_uring ring_;
  std::thread reaper_;
};

class ThreadQueue final : public IoQueue {
 public:
  ThreadQueue(int descriptor, bool buffered) : descriptor_(descriptor), buffered_(buffered) {}

  void submit(IoRequest request) override {
    threads_.submit([this, request = std::move(request)] { serve(request); });
  }

 private:
  void serve(const IoRequest& request) {
    const int64_t failed_flushes = failed_flushes_;
    std::exception_ptr error = transfer_rest(descriptor_, request, 0);
    if (buffered_) {
      if (!error && request.direction == Direction::kWrite) error = flush(failed_flushes);
      // The whole file, because a cached folio that straddles the range would be kept.
      posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED);
    }
    request.done(error);
  }

  /// A failed write-back is reported once, to any thread, so it fails every write that had begun.
  std::exception_ptr flush(int64_t failed_before_write) {
    const std::lock_guard lock(flush_mutex_);
    if (fdatasync(descriptor_) != 0) {
      flush_error_ = errno;
      ++failed_flushes_;
    }
    return failed_flushes_ == failed_before_write ? nullptr : system_failure(flush_error_);
  }

  const int descriptor_;
  const bool buffered_;
  std::mutex flush_mutex_;
  int flush_error_ = 0;
  std::atomic<int64_t> failed_flushes_ = 0;
  ThreadPool threads_{kThreads};
};

/// Some file systems take the flag and refuse the transfers, so one is tried.
bool enable_direct_io(int descriptor) {
  const int flags = fcntl(descriptor, F_GETFL);
  if (fcntl(descriptor, F_SETFL, flags | O_DIRECT) != 0) return false;
  const Pages page(kPageBytes);
  if (pwrite(descriptor, page.data(), kPageBytes, 0) >= 0 || errno != EINVAL) return true;
  fcntl(descriptor, F_SETFL, flags);
  return false;
}

}  // namespace

std::unique_ptr<IoQueue> open_io_queue(int descriptor, int depth) {
  if (!enable_direct_io(descriptor)) {
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);  // No reading ahead.
    return std::make_unique<ThreadQueue>(descriptor, /*buffered=*/true);
  }
  io_uring ring{};
  if (io_uring_queue_init(depth, &ring, 0) == 0) {
    // The feature came in Linux 5.6, with plain reads and writes. A sandbox may allow setting a
    // ring up and forbid entering it.
    if ((ring.features & IORING_FEAT_RW_CUR_POS) != 0 &&
        syscall(SYS_io_uring_enter, ring.ring_fd, 0, 0, 0, nullptr, 0) == 0) {
      return std::make_unique<RingQueue>(descriptor, ring);
    }
    io_uring_queue_exit(&ring);
  }
  return std::make_unique<ThreadQueue>(descriptor, /*buffered=*/false);
}

}  // namespace tiercel
