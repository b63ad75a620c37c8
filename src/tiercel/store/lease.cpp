#include "tiercel/store/lease.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <optional>
#include <random>
#include <sstream>

#include "tiercel/core/error.h"

namespace tiercel {
namespace {

constexpr size_t kScratchDigits = 16;
constexpr std::string_view kFormatLine = "tiercel-lease 1\n";
constexpr std::string_view kUnknownHost = "unknown";
constexpr int64_t kSilentSeconds = 900;

/// Equal for two processes only if a process id means the same to both.
std::string host_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  const std::string processes = std::filesystem::read_symlink("/proc/self/ns/pid", error);
  std::array<char, 256> name{};  // Clones of one virtual machine share a boot id.
  if (boot.empty() || error || gethostname(name.data(), name.size() - 1) != 0) {
    return std::string(kUnknownHost);
  }
  return fmt::format("{}/{}/{}", name.data(), boot, processes);
}

struct ProcessState {
  char letter = 0;
  int64_t start_ticks = 0;  ///< Tells a process from a later one with the same id.
};

std::optional<ProcessState> process_state(int pid) {
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  ProcessState state;
  fields >> state.letter;
  std::string skipped;
  for (int field = 4; field < 22; ++field) fields >> skipped;
  if (fields >> state.start_ticks) return state;
  return std::nullopt;
}

/// Empty if this host cannot tell.
std::optional<bool> has_ended(int pid, int64_t start_ticks) {
  if (kill(pid, 0) != 0 && errno == ESRCH) return true;
  const std::optional<ProcessState> state = process_state(pid);
  if (!state || start_ticks == 0) return std::nullopt;
  return state->letter == 'Z' || state->start_ticks != start_ticks;
}

}  // namespace

std::string new_scratch_name() {
  std::random_device random;
  return fmt::format("{}{:08x}{:08x}", kScratchPrefix, random(), random());
}

bool is_scratch_name(std::string_view name) {
  return name.starts_with(kScratchPrefix) &&
         name.size() == kScratchPrefix.size() + kScratchDigits &&
         name.find_first_not_of("0123456789abcdef", kScratchPrefix.size()) == std::string::npos;
}

std::string own_lease() {
  return fmt::format("{}host {}\npid {}\nstarted {}\nseconds {}\n", kFormatLine, host_identity(),
                     getpid(), process_state(getpid()).value_or(ProcessState{}).start_ticks,
                     kLeaseSeconds);
}

bool is_abandoned(std::string_view lease, int64_t age_seconds) {
  // A run that was killed as it began may have written nothing yet.
  if (lease.empty()) return age_seconds > kLeaseSeconds;
  if (!lease.starts_with(kFormatLine)) return false;
  std::istringstream fields(std::string(lease.substr(kFormatLine.size())));
  std::string label;
  std::string host;
  int pid = 0;
  int64_t start_ticks = 0;
  int64_t seconds = 0;
  std::getline(fields >> label >> std::ws, host);
  if (!(fields >> label >> pid >> label >> start_ticks >> label >> seconds) || pid <= 0) {
    return false;
  }
  const bool expired = age_seconds > seconds;
  if (host == kUnknownHost || host != host_identity()) return expired;
  // A stopped process renews nothing, and yet it will want its scratch when it continues.
  return has_ended(pid, start_ticks).value_or(expired);
}

void SilentScratch::note(std::string name, int64_t age_seconds) {
  if (age_seconds > kSilentSeconds) names_.push_back(std::move(name));
}

void SilentScratch::tell(const std::string& path, const Warn& warn) const {
  if (names_.empty()) return;
  warn(fmt::format(
      "offload path {} holds scratch that no run has renewed lately: {}{}. It is kept for {} days, "
      "in case its run is only suspended. If that has ended, delete it to free the space.",
      path, names_[0], names_.size() > 1 ? fmt::format(" and {} more", names_.size() - 1) : "",
      kLeaseSeconds / (24 * 3600)));
}

LeaseRenewal::LeaseRenewal(std::function<void()> renew, double period_seconds)
    : thread_([this, renew = std::move(renew), period_seconds] {
        const std::chrono::duration<double> period(period_seconds);
        std::unique_lock lock(mutex_);
        while (!wake_.wait_for(lock, period, [this] { return stopping_; })) {
          lock.unlock();
          try {
            renew();
          } catch (const std::exception&) {
            // Storage that stays out of reach is reported by the transfers.
          }
          lock.lock();
        }
      }) {}

LeaseRenewal::~LeaseRenewal() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

}  // namespace tiercel
