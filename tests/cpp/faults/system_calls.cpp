#include "faults/system_calls.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <mutex>
#include <optional>
#include <thread>

#include "faults/unsynced.h"
#include "tiercel/core/pages.h"
#include "tiercel/core/stopwatch.h"

namespace tiercel::testing {
namespace {

enum class Call : uint8_t { read, write, reserve, sync, name, make_folder, connect, receive };

struct State {
  Fault fault;
  std::string out;
  FaultCounts& counts;
  std::mt19937_64 random;
  Unsynced unsynced;
  std::mutex mutex;
  std::atomic<bool> is_armed = true;
  std::optional<Stopwatch> since_first_strike;
};

State* state = nullptr;
/// What the faults' own code calls goes straight through.
thread_local bool is_inside = false;

[[noreturn]] void die() {
  raise(SIGKILL);
  std::abort();
}

bool can_strike(Call call, const std::string& path) {
  const Fault& fault = state->fault;
  if (!state->is_armed && !state->since_first_strike) return false;
  if (call == Call::connect) return fault.kind == FaultKind::s3_outage;
  if (call == Call::receive || fault.kind >= FaultKind::s3_error) {
    return call == Call::receive && fault.kind >= FaultKind::s3_error;
  }
  if (!path.starts_with(fault.folder)) return false;
  switch (fault.kind) {
    case FaultKind::full_disk:
      return call == Call::write || call == Call::reserve || call == Call::make_folder;
    case FaultKind::short_transfers:
      return call == Call::read || call == Call::write;
    case FaultKind::flipped_bit:
      // Only what has a checksum. Checkpoints are flipped on disk by the test itself.
      return path.find("/checkpoints/") != std::string::npos
                 ? call == Call::read
                 : path.ends_with("/chunks") && call <= Call::write;
    default:
      return true;
  }
}

/// One call. Calls take turns, so that none is half done when the power goes.
class Turn {
 public:
  Turn(Call call, std::string path) : path_(std::move(path)), lock_(state->mutex) {
    is_inside = true;
    if (!can_strike(call, path_)) return;
    const Fault& fault = state->fault;
    const int64_t index = state->counts.could_strike++ - fault.first_call;
    if (index < 0) return;
    if (index == 0) state->since_first_strike.emplace();
    if (fault.kind == FaultKind::event || fault.kind == FaultKind::s3_event) {
      if (index > 0) return;
      fault.action();
    }
    if (index >= fault.calls && state->since_first_strike->seconds() >= fault.seconds) return;
    ++state->counts.struck;
    kind_ = fault.kind;
  }
  ~Turn() { is_inside = false; }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

  FaultKind kind() const { return kind_; }
  /// Whether the ledger of what is not synced has to hear of the call.
  bool is_in_ledger() const {
    const FaultKind kind = state->fault.kind;
    return (kind == FaultKind::power_cut || kind == FaultKind::io_error) &&
           path_.starts_with(state->out);
  }
  bool is_deadly() const { return kind_ >= FaultKind::kill && kind_ <= FaultKind::dead_rank; }

  /// Whether the call is to return -1. It does not return if the fault is deadly.
  bool fails() {
    if (kind_ == FaultKind::power_cut) state->unsynced.lose_some_of_everything(state->random);
    if (kind_ == FaultKind::dead_rank) {
      lock_.unlock();
      std::this_thread::sleep_for(std::chrono::milliseconds(30));
    }
    if (is_deadly()) die();
    errno = kind_ == FaultKind::full_disk ? ENOSPC : EIO;
    return kind_ == FaultKind::full_disk || kind_ == FaultKind::io_error;
  }

 private:
  std::string path_;
  std::unique_lock<std::mutex> lock_;
  FaultKind kind_ = FaultKind::none;
};

bool is_watched() { return state != nullptr && state->fault.kind != FaultKind::none && !is_inside; }

/// Fewer of `bytes`, though whole pages where the file needs that.
size_t part_of(int descriptor, size_t bytes) {
  const size_t unit = (fcntl(descriptor, F_GETFL) & O_DIRECT) != 0 ? kPageBytes : 1;
  return std::min(bytes, (state->random() % (bytes / unit + 1) + 1) * unit);
}

void flip_bit_in(void* data, size_t bytes) {
  static_cast<uint8_t*>(data)[state->random() % bytes] ^= 1 << state->random() % 8;
}

/// `move(data, bytes)` makes the real call.
template <typename Move>
ssize_t transfer(Call call, int descriptor, void* data, size_t bytes, off_t offset, Move move) {
  if (!is_watched() || bytes == 0) return move(data, bytes);
  Turn turn(call, path_of(descriptor));
  if (call == Call::write && turn.is_in_ledger()) state->unsynced.writing(descriptor, offset);
  if (turn.is_deadly()) move(data, part_of(descriptor, bytes));
  if (turn.fails()) return -1;
  if (turn.kind() == FaultKind::short_transfers) {
    errno = EINTR;
    return state->random() % 8 == 0 ? -1 : move(data, part_of(descriptor, bytes));
  }
  if (turn.kind() != FaultKind::flipped_bit) return move(data, bytes);
  if (call == Call::read) {
    const ssize_t moved = move(data, bytes);
    flip_bit_in(data, bytes);
    return moved;
  }
  const Pages copy(static_cast<int64_t>(bytes));
  flip_bit_in(std::memcpy(copy.data(), data, bytes), bytes);
  return move(copy.data(), bytes);
}

/// `note` tells the ledger of a change that has succeeded.
template <typename Change, typename Note>
int change_name(Call call, const std::string& path, Change change, Note note) {
  if (!is_watched()) return change();
  Turn turn(call, path);
  if (turn.fails() || change() != 0) return -1;
  if (turn.is_in_ledger()) note();
  return 0;
}

ssize_t change_status(char* reply, ssize_t bytes, const std::string& status) {
  if (!std::string_view(reply, bytes).starts_with("HTTP/1.1 204")) {
    status.copy(reply + 9, 3);
    return bytes;
  }
  // Under any other status, the client would wait for a body.
  const std::string empty = "HTTP/1.1 " + status + " \r\nContent-Length: 0\r\n\r\n";
  return static_cast<ssize_t>(empty.copy(reply, bytes));
}

ssize_t spoil_reply(FaultKind kind, char* reply, ssize_t bytes) {
  if (kind == FaultKind::s3_error) {
    constexpr std::array kStatuses{"503", "500", "429", "403"};
    return change_status(reply, bytes, kStatuses[state->random() % kStatuses.size()]);
  }
  if (kind == FaultKind::s3_throttling) {
    const bool passes = state->counts.struck > 1 && state->random() % 4 == 0;
    return passes ? bytes : change_status(reply, bytes, "503");
  }
  if (kind == FaultKind::s3_time_out || kind == FaultKind::s3_outage) {
    errno = kind == FaultKind::s3_outage ? ECONNRESET : ETIMEDOUT;
    return -1;
  }
  return bytes;
}

}  // namespace

void inject(const Fault& fault, const std::string& out, FaultCounts& counts) {
  state = new State{fault, out, counts, std::mt19937_64(fault.seed)};
}

void set_armed(bool is_armed) { state->is_armed = is_armed; }

void pass_call_on(const std::string& path) { const Turn turn(Call::name, path); }

void cut_power() {
  const Turn turn(Call::name, "");
  ++state->counts.struck;
  state->unsynced.lose_some_of_everything(state->random);
  die();
}

}  // namespace tiercel::testing

using namespace tiercel::testing;

#define REAL(name)                                                                         \
  [] {                                                                                     \
    static const auto real = reinterpret_cast<decltype(&::name)>(dlsym(RTLD_NEXT, #name)); \
    return real;                                                                           \
  }()

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ssize_t pread(int file, void* data, size_t bytes, off_t offset) {
  return transfer(Call::read, file, data, bytes, offset,
                  [=](void* to, size_t count) { return REAL(pread)(file, to, count, offset); });
}

ssize_t pwrite(int file, const void* data, size_t bytes, off_t offset) {
  return transfer(
      Call::write, file, const_cast<void*>(data), bytes, offset,
      [=](void* from, size_t count) { return REAL(pwrite)(file, from, count, offset); });
}

ssize_t write(int file, const void* data, size_t bytes) {
  const auto real = [=](const void* from, size_t count) { return REAL(write)(file, from, count); };
  const off_t offset = lseek(file, 0, SEEK_CUR);
  if (offset < 0) return real(data, bytes);
  return transfer(Call::write, file, const_cast<void*>(data), bytes, offset, real);
}

int fallocate(int file, int mode, off_t offset, off_t bytes) {
  if (is_watched() && Turn(Call::reserve, path_of(file)).fails()) return -1;
  return REAL(fallocate)(file, mode, offset, bytes);
}

// The ledger stands in for the disk, so nothing has to wait for one.
int fsync(int file) {
  if (!is_watched()) return 0;
  Turn turn(Call::sync, path_of(file));
  if (turn.kind() == FaultKind::io_error) state->unsynced.lose_bytes_of(file, state->random);
  if (turn.fails()) return -1;
  state->unsynced.syncing(file);
  return 0;
}

int fdatasync(int file) { return fsync(file); }

int rename(const char* from, const char* to) noexcept {
  return change_name(
      Call::name, to, [=] { return REAL(rename)(from, to); },
      [=] { state->unsynced.renamed(from, to); });
}

int mkdir(const char* path, mode_t mode) noexcept {
  return change_name(
      Call::make_folder, path, [=] { return REAL(mkdir)(path, mode); },
      [=] { state->unsynced.created(path); });
}

int unlinkat(int folder, const char* name, int flags) noexcept {
  return change_name(
      Call::name, path_of(folder) / name, [=] { return REAL(unlinkat)(folder, name, flags); },
      [] {});
}

int connect(int socket, const sockaddr* address, socklen_t bytes) {
  if (is_watched() && Turn(Call::connect, "").kind() == FaultKind::s3_outage) {
    errno = ECONNREFUSED;
    return -1;
  }
  return REAL(connect)(socket, address, bytes);
}

ssize_t recv(int socket, void* data, size_t bytes, int flags) {
  const ssize_t received = REAL(recv)(socket, data, bytes, flags);
  constexpr std::string_view kSuccess = "HTTP/1.1 20";
  if (!is_watched() || received <= std::ssize(kSuccess) ||
      std::memcmp(data, kSuccess.data(), kSuccess.size()) != 0) {
    return received;
  }
  const Turn turn(Call::receive, "");
  return spoil_reply(turn.kind(), static_cast<char*>(data), received);
}

// Transfers on a ring would pass all of this by.
int io_uring_queue_init(unsigned /*entries*/, void* /*ring*/, unsigned /*flags*/) {
  return -ENOSYS;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
