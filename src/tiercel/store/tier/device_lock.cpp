#include "tiercel/store/tier/device_lock.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cmath>

#include "tiercel/core/error.h"
#include "tiercel/store/checksum.h"

namespace tiercel {
namespace {

constexpr double kTurnSeconds = 0.1;

/// Sleeps while `word` holds `value`. False if it still does after `seconds`.
bool await_change(std::atomic<uint32_t>& word, uint32_t value, double seconds) {
  const Stopwatch waited;
  while (word == value) {
    const double left = seconds - waited.seconds();
    if (left <= 0) return false;
    const timespec timeout{.tv_sec = static_cast<time_t>(left),
                           .tv_nsec = static_cast<long>(std::fmod(left, 1) * 1e9)};
    syscall(SYS_futex, &word, FUTEX_WAIT, value, &timeout, nullptr, 0);
  }
  return true;
}

}  // namespace

/// The layout's version is in the shared memory's name. All zeros is a free lock.
struct DeviceLock::Tickets {
  std::atomic<uint32_t> next;
  std::atomic<uint32_t> serving;
};

std::unique_ptr<DeviceLock> DeviceLock::open(const std::string& device, double patience_seconds) {
  std::string name = fmt::format("/tiercel-lock-1-{}-{:016x}", geteuid(),
                                 checksum(std::as_bytes(std::span(device))));
  const int descriptor = shm_open(name.c_str(), O_RDWR | O_CREAT, 0600);
  if (descriptor < 0) return nullptr;
  struct stat status {};
  void* memory = MAP_FAILED;
  // Allocated now, because touching a hole in a full tmpfs raises SIGBUS.
  if (fstat(descriptor, &status) == 0 && status.st_uid == geteuid() &&
      posix_fallocate(descriptor, 0, sizeof(Tickets)) == 0) {
    memory = mmap(nullptr, sizeof(Tickets), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  }
  if (memory == MAP_FAILED) {
    close(descriptor);
    return nullptr;
  }
  flock(descriptor, LOCK_SH | LOCK_NB);  // Lets the last user know that it is the last.
  return std::unique_ptr<DeviceLock>(
      new DeviceLock(std::move(name), descriptor, static_cast<Tickets*>(memory), patience_seconds));
}

DeviceLock::DeviceLock(std::string name, int descriptor, Tickets* tickets, double patience_seconds)
    : name_(std::move(name)),
      descriptor_(descriptor),
      tickets_(tickets),
      patience_seconds_(patience_seconds) {}

DeviceLock::~DeviceLock() {
  release();
  munmap(tickets_, sizeof(Tickets));
  if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0) shm_unlink(name_.c_str());
  close(descriptor_);
}

void DeviceLock::acquire() {
  ticket_ = tickets_->next++;
  for (;;) {
    const uint32_t serving = tickets_->serving;
    const auto turns_ahead = static_cast<int32_t>(ticket_ - serving);
    if (turns_ahead <= 0) break;  // Below zero, this process was itself skipped while stopped.
    if (!await_change(tickets_->serving, serving, patience_seconds_)) end_turn(serving);
  }
  held_ = true;
  turn_ = {};
}

void DeviceLock::release() {
  if (std::exchange(held_, false)) end_turn(ticket_);
}

bool DeviceLock::should_yield() const {
  return held_ && tickets_->next != ticket_ + 1 && turn_.seconds() > kTurnSeconds;
}

void DeviceLock::end_turn(uint32_t ticket) {
  if (tickets_->serving.compare_exchange_strong(ticket, ticket + 1) &&
      tickets_->next != ticket + 1) {
    syscall(SYS_futex, &tickets_->serving, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

}  // namespace tiercel
