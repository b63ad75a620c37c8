#pragma once

#include <filesystem>
#include <memory>

#include "tiercel/store/lease.h"

// Where flock is missing, or may hold on one host only, a run shows that it has a lock file by
// touching it every second. No clocks are compared, and a killed run's file blocks nobody. A run
// that is suspended looks like a killed one.

namespace tiercel {

/// Whether the file lies where mount options can make flock succeed for two hosts at once.
bool is_on_shared_file_system(int descriptor);

/// Watches a lock file that was there before, for ten seconds at most. Returns false if another
/// process touches it or takes it meanwhile.
bool take_over_if_still(int descriptor, const std::filesystem::path& path);

/// The descriptor must stay open for as long as the result lives.
std::unique_ptr<LeaseRenewal> start_pulse(int descriptor);

}  // namespace tiercel
