#include "tiercel/output/lock_pulse.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <fstream>
#include <optional>
#include <string>
#include <utility>

#include "tiercel/core/interruption.h"

namespace tiercel {
namespace {

constexpr std::chrono::duration<double> kPulsePeriod(1);
constexpr int kMissedPulses = 10;

/// Opens the file anew, which makes NFS ask its server.
std::optional<std::pair<int64_t, int64_t>> last_touch_of(const std::filesystem::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return std::nullopt;
  struct stat status {};
  fstat(descriptor, &status);
  close(descriptor);
  return std::pair<int64_t, int64_t>(status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

}  // namespace

bool is_on_shared_file_system(int descriptor) {
  // NFS, Lustre, GPFS, BeeGFS, Ceph, CIFS, SMB2, 9P and FUSE.
  constexpr std::array<uint32_t, 9> kShared{0x6969,     0x0BD00BD0, 0x47504653,
                                            0x19830326, 0x00C36400, 0xFF534D42,
                                            0xFE534D42, 0x01021997, 0x65735546};
  struct statfs system {};
  return fstatfs(descriptor, &system) == 0 &&
         std::ranges::count(kShared, static_cast<uint32_t>(system.f_type)) > 0;
}

bool take_over_if_still(int descriptor, const std::filesystem::path& path) {
  const auto first = last_touch_of(path);
  for (int missed = 0; missed < kMissedPulses; ++missed) {
    sleep_interruptibly(kPulsePeriod);
    const auto now = last_touch_of(path);
    if (!now) return true;  // Its run has ended, and the caller makes a new file.
    if (now != first) return false;
  }
  // Of several that came to this at once, the last to write wins. A full disk must stop none.
  const std::string own = new_scratch_name();
  if (pwrite(descriptor, own.data(), own.size(), 0) < 0 || fsync(descriptor) != 0) return true;
  sleep_interruptibly(kPulsePeriod);
  std::string last;
  std::ifstream(path) >> last;
  return last == own;
}

std::unique_ptr<LeaseRenewal> start_pulse(int descriptor) {
  return std::make_unique<LeaseRenewal>([descriptor] { futimens(descriptor, nullptr); },
                                        kPulsePeriod.count());
}

}  // namespace tiercel
