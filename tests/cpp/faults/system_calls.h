#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>

// The program's own pread, fsync, rename, recv and so on, which stand before the C library's. So
// the engine under test is the real one, down to its system calls.

namespace tiercel::testing {

enum class FaultKind : uint8_t {
  none,
  kill,       ///< SIGKILL, in the middle of the call if that is a write.
  power_cut,  ///< The same, and what was not synced is lost.
  dead_rank,  ///< The calling thread stops for good, and the job is killed a little later.
  full_disk,
  io_error,
  short_transfers,  ///< And interrupted ones.
  flipped_bit,
  event,  ///< The call succeeds, after the fault's action.
  s3_error,
  s3_time_out,
  s3_outage,      ///< Connections are reset, and new ones are refused.
  s3_throttling,  ///< Three replies in four become 503.
  s3_event,
};

struct Fault {
  FaultKind kind = FaultKind::none;
  std::string folder;      ///< It strikes calls on what lies below this, or for S3 on any socket.
  int64_t first_call = 0;  ///< Among those that it could strike.
  int64_t calls = 1;
  uint64_t seed = 0;
  double seconds = 0;            ///< It lasts at least this long too, unless it is an event.
  std::function<void()> action;  ///< Of an event.
};

/// In memory that outlives the process.
struct FaultCounts {
  std::atomic<int64_t> could_strike = 0;
  std::atomic<int64_t> struck = 0;
};

/// For the rest of this process. A power cut concerns `out`.
void inject(const Fault& fault, const std::string& out, FaultCounts& counts);

/// While a fault is not armed, calls neither count nor start it.
void set_armed(bool is_armed);

/// Counts as a call on `path`, for moments at which a run makes none.
void pass_call_on(const std::string& path);

[[noreturn]] void cut_power();

}  // namespace tiercel::testing
