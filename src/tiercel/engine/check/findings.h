#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "tiercel/device/device.h"

namespace tiercel {

/// The device has got something wrong. Other errors of a check, such as a lost rank, are not this.
class CheckFailure : public RunError {
 public:
  using RunError::RunError;
};

/// Gathers what a device gets wrong, so that one run of the self-check shows all of it.
class Findings {
 public:
  explicit Findings(Device& device) : device_(device) {}

  /// Runs the device's side of a comparison, and says whether it ended. A RunError counts as a
  /// failed comparison. If the device does not survive it, later work is not started.
  bool attempt(std::string_view subject, const std::function<void()>& work);
  /// Counts a comparison, which has failed if there are `mismatches`.
  void add(std::string_view subject, const std::vector<std::string>& mismatches);

  /// Throws a CheckFailure with a line for each mismatch, if there is any.
  void require_none() const;

 private:
  Device& device_;
  std::string lines_;
  int compared_ = 0;
  int failed_ = 0;
  int skipped_ = 0;
  bool device_lost_ = false;
};

}  // namespace tiercel
