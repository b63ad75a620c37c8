#pragma once

#include <cstdint>

namespace tiercel {

/// The memory that this process could still take, within its container's limit.
int64_t available_memory_bytes();

/// Gives freed heap back to the system, so that it no longer counts as resident.
void return_free_memory();

/// This process's resident memory, after giving freed heap back to the system.
int64_t resident_bytes();

/// The physical cores that this process may run on, within its container's CPU quota.
int usable_cores();

/// The default of --threads: the first number in $OMP_NUM_THREADS, or else the usable cores.
int default_threads();

}  // namespace tiercel
