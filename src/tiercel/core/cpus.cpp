#include "tiercel/core/cpus.h"

#include <dlfcn.h>
#include <link.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <optional>
#include <set>
#include <string>

namespace tiercel {
namespace {

using CpuMask = std::array<cpu_set_t, 8>;  // One set holds only 1,024 CPUs.

std::mutex cpus_mutex;
Cpus cpus_in_use;
std::optional<Cpus> cpus_before_confinement;
/// Counts the changes of `cpus_in_use` that OpenMP's threads have to follow.
std::atomic<int> cpus_version = 0;

bool openmp_may_bind() {
  constexpr std::array kVariables{"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"};
  return std::ranges::any_of(kVariables,
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

/// Binding is advice: a refusal leaves the thread where it was.
void bind_thread(pid_t thread, const Cpus& cpus) {
  CpuMask mask{};
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof(mask), mask.data());
  sched_setaffinity(thread, sizeof(mask), mask.data());
}

void publish_cpus(const Cpus& cpus) {
  cpus_in_use = cpus;
  if (openmp_may_bind()) ++cpus_version;
}

void bind_all_threads(const Cpus& cpus) {
  std::error_code ignored;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task", ignored)) {
    bind_thread(std::stoi(thread.path().filename()), cpus);
  }
  publish_cpus(cpus);
}

/// There may be several: PyTorch brings its own, and only the first to load saw all the CPUs.
std::vector<std::string> openmp_runtimes() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* found) {
        const std::string name = std::filesystem::path(library->dlpi_name).filename();
        if (name.starts_with("libgomp") || name.starts_with("libomp") ||
            name.starts_with("libiomp")) {
          static_cast<std::vector<std::string>*>(found)->emplace_back(library->dlpi_name);
        }
        return 0;
      },
      &paths);
  return paths;
}

std::vector<Cpus> places_of(const std::string& runtime) {
  void* library = dlopen(runtime.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return {};
  const auto count = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_num_places"));
  const auto size = reinterpret_cast<int (*)(int)>(dlsym(library, "omp_get_place_num_procs"));
  const auto list = reinterpret_cast<void (*)(int, int*)>(dlsym(library, "omp_get_place_proc_ids"));
  std::vector<Cpus> places(count != nullptr && size != nullptr && list != nullptr ? count() : 0);
  for (int index = 0; index < std::ssize(places); ++index) {
    places[index].resize(size(index));
    list(index, places[index].data());
    std::ranges::sort(places[index]);
  }
  dlclose(library);
  return places;
}

Cpus cpus_without_openmp() {
  if (!openmp_may_bind()) return allowed_cpus(0);
  std::vector<std::vector<Cpus>> runtimes;
  for (const std::string& path : openmp_runtimes()) runtimes.push_back(places_of(path));
  const Cpus allowed = allowed_cpus(0);  // LLVM's runtime binds only once it has been asked.
  std::set<int> own(allowed.begin(), allowed.end());
  for (const std::vector<Cpus>& places : runtimes) {
    if (places.empty() || !std::ranges::includes(places.front(), allowed)) continue;
    for (const Cpus& place : places) own.insert(place.begin(), place.end());
  }
  return {own.begin(), own.end()};
}

}  // namespace

Cpus allowed_cpus(pid_t process) {
  CpuMask mask{};
  if (sched_getaffinity(process, sizeof(mask), mask.data()) != 0) return {};
  Cpus cpus;
  for (int cpu = 0; cpu < std::ssize(mask) * CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof(mask), mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

Cpus own_cpus() {
  if (const std::scoped_lock lock(cpus_mutex); cpus_before_confinement) return cpus_in_use;
  return cpus_without_openmp();
}

void use_own_cpus() {
  if (!openmp_may_bind()) return;
  const Cpus cpus = own_cpus();
  bind_thread(0, cpus);
  const std::scoped_lock lock(cpus_mutex);
  publish_cpus(cpus);
}

void leave_openmp_place() {
  thread_local int followed_version = 0;
  if (followed_version == cpus_version) return;
  const std::scoped_lock lock(cpus_mutex);
  followed_version = cpus_version;
  bind_thread(0, cpus_in_use);
}

void confine_process(const Cpus& cpus) {
  Cpus before = own_cpus();
  const std::scoped_lock lock(cpus_mutex);
  if (!cpus_before_confinement) cpus_before_confinement = std::move(before);
  bind_all_threads(cpus);
}

void end_confinement() {
  const std::scoped_lock lock(cpus_mutex);
  if (cpus_before_confinement) bind_all_threads(*cpus_before_confinement);
  cpus_before_confinement.reset();
}

}  // namespace tiercel
