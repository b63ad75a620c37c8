#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "tiercel/core/error.h"

namespace tiercel {

/// Each run keeps its scratch under a name of its own, beside a small file that says whose it is.
inline constexpr std::string_view kScratchPrefix = "tiercel-scratch-";
inline constexpr const char* kLeaseName = "lease";
/// A lease that was not renewed for this long has expired. A job that a scheduler suspends, or a
/// laptop that sleeps, renews nothing and may come back after a long weekend.
inline constexpr int64_t kLeaseSeconds = int64_t{7} * 24 * 3600;
inline constexpr double kRenewalSeconds = 60;

/// A name that no other run will choose.
std::string new_scratch_name();
bool is_scratch_name(std::string_view name);

/// The content of a lease held by this process.
std::string own_lease();

/// Whether the scratch under a lease may be removed. Never, if the format is not known.
/// Take `age_seconds` from two timestamps of the storage itself: hosts' clocks disagree.
bool is_abandoned(std::string_view lease, int64_t age_seconds);

/// Tells the user of scratch that is kept although its run has stopped renewing it.
class SilentScratch {
 public:
  void note(std::string name, int64_t age_seconds);
  void tell(const std::string& path, const Warn& warn) const;

 private:
  std::vector<std::string> names_;
};

/// Renews a lease for as long as this object lives. A renewal that throws is tried again later.
class LeaseRenewal {
 public:
  explicit LeaseRenewal(std::function<void()> renew, double period_seconds = kRenewalSeconds);
  ~LeaseRenewal();

 private:
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tiercel
