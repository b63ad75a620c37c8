#include "tiercel/core/host.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <set>

#include "tiercel/core/cgroup.h"
#include "tiercel/core/cpus.h"
#include "tiercel/core/error.h"
#include "tiercel/core/kernel_files.h"

namespace tiercel {
namespace {

constexpr int64_t kKiB = 1024;

/// Counts the hardware threads of one core once.
int own_physical_cores() {
  std::set<int64_t> first_siblings;
  for (const int cpu : own_cpus()) {
    const auto list =
        fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu);
    first_siblings.insert(read_number(list).value_or(cpu));
  }
  return std::max(1, static_cast<int>(first_siblings.size()));
}

}  // namespace

int64_t available_memory_bytes() {
  const auto available_kib = read_field("/proc/meminfo", "MemAvailable:");
  const int64_t on_host =
      available_kib ? *available_kib * kKiB : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min(on_host, cgroup_free_bytes().value_or(on_host));
}

void return_free_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

int64_t resident_bytes() {
  return_free_memory();
  const auto resident_kib = read_field("/proc/self/status", "VmRSS:");
  if (!resident_kib) throw RunError("cannot read /proc/self/status. Mount /proc.");
  return *resident_kib * kKiB;
}

int usable_cores() {
  const int cores = own_physical_cores();
  // Rounded down: threads that wait for each other all stall when the quota stops one.
  return std::clamp(static_cast<int>(std::floor(cgroup_cores().value_or(cores))), 1, cores);
}

int default_threads() {
  // Far more than any machine has is a mistake, and so is what OpenMP itself would ignore.
  constexpr int64_t kMostThreads = 4096;
  const char* list = std::getenv("OMP_NUM_THREADS");
  char* end = nullptr;
  const int64_t first = list == nullptr ? 0 : std::strtoll(list, &end, 10);
  const bool is_valid =
      first > 0 && first <= kMostThreads && (*end == '\0' || *end == ',' || *end == ' ');
  return is_valid ? static_cast<int>(first) : usable_cores();
}

}  // namespace tiercel
