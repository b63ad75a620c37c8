#include "tiercel/comm/cores.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <map>
#include <string>
#include <string_view>

#include "tiercel/comm/agreement.h"
#include "tiercel/core/cpus.h"
#include "tiercel/core/host.h"

namespace tiercel {
namespace {

std::string read_word(const std::string& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

/// mpirun or its daemon. A rank leads a process group, which a wrapper script's children share.
pid_t launching_process() {
  std::ifstream status(fmt::format("/proc/{}/status", getpgrp()));
  for (std::string word; status >> word;) {
    if (pid_t parent = 0; word == "PPid:" && status >> parent) return parent;
  }
  return getppid();
}

bool is_in_environment(const char* variable) { return std::getenv(variable) != nullptr; }

/// Who bound a rank, as far as it can see. Among ranks, the later value counts.
enum class Binder : uint8_t { unseen, open_mpi, user };

Binder binder_under_open_mpi_4() {
  constexpr std::array kChoices{
      "OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_hwloc_base_cpu_list",
      "OMPI_MCA_hwloc_base_cpu_set",        "OMPI_MCA_rmaps_base_mapping_policy",
      "OMPI_MCA_rmaps_base_cpus_per_proc",  "OMPI_MCA_orte_rankfile"};
  const bool by_default = is_in_environment("OMPI_MCA_orte_bound_at_launch") &&
                          std::ranges::none_of(kChoices, is_in_environment);
  return by_default ? Binder::open_mpi : Binder::user;
}

/// It passes no option on to its ranks, so those on mpirun's own host read its command line.
Binder binder_under_open_mpi_5() {
  constexpr std::array<std::string_view, 14> kChoices{"-bind-to",
                                                      "-map-by",
                                                      "-cpu-list",
                                                      "-cpu-set",
                                                      "-cpus-per-",
                                                      "-rankfile",
                                                      "hwloc_base_binding_policy",
                                                      "hwloc_base_cpu_",
                                                      "hwloc_default_binding_policy",
                                                      "hwloc_default_cpu_list",
                                                      "rmaps_base_mapping_policy",
                                                      "rmaps_default_mapping_policy",
                                                      "bindto",
                                                      "mapby"};
  const auto chooses = [&](std::string_view word, std::string_view prefix) {
    if (word.starts_with(prefix)) word.remove_prefix(prefix.size());
    return std::ranges::any_of(kChoices, [&](auto choice) { return word.starts_with(choice); });
  };
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (chooses(*variable, "PRTE_MCA_") || chooses(*variable, "OMPI_MCA_")) return Binder::user;
  }
  std::ifstream command(fmt::format("/proc/{}/cmdline", launching_process()));
  std::string word;
  if (!std::getline(command, word, '\0') || !word.ends_with("prterun")) return Binder::unseen;
  while (std::getline(command, word, '\0')) {
    if (chooses(word, "") || chooses(word, "-")) return Binder::user;
  }
  return Binder::open_mpi;
}

bool bound_by_default(Communicator& job) {
  const Binder binder = std::ranges::max(from_all_ranks(job, is_in_environment("PRTE_LAUNCHED")
                                                                 ? binder_under_open_mpi_5()
                                                                 : binder_under_open_mpi_4()));
  // Only up to two ranks get a single core each by default.
  return binder == Binder::open_mpi || (binder == Binder::unseen && job.ranks() <= 2);
}

/// In the order of sockets, so that a rank's cores lie close together.
std::vector<Core> cores_of(const std::vector<int>& cpus) {
  std::map<std::pair<int, int>, Core> by_place;
  for (const int cpu : cpus) {
    const auto read = [&](const char* name, int fallback) {
      const std::string word =
          read_word(fmt::format("/sys/devices/system/cpu/cpu{}/topology/{}", cpu, name));
      return word.empty() ? fallback : std::stoi(word);
    };
    by_place[{read("physical_package_id", 0), read("thread_siblings_list", cpu)}].push_back(cpu);
  }
  std::vector<Core> cores;
  cores.reserve(by_place.size());
  for (const auto& [place, core] : by_place) cores.push_back(core);
  return cores;
}

}  // namespace

std::vector<Core> share_of_cores(const std::vector<Core>& cores, int ranks, int index,
                                 int threads) {
  if (std::ssize(cores) < int64_t{ranks} * threads) return cores;
  const Range share = even_part(std::ssize(cores), ranks, index);
  return {cores.begin() + share.begin, cores.begin() + share.end};
}

OwnCores::OwnCores(Communicator& job, int threads) : threads_(threads) {
  try {
    take_share(job);
  } catch (...) {
    end_confinement();
    throw;
  }
}

void OwnCores::take_share(Communicator& job) {
  if (bound_by_default(job)) {
    if (const Cpus wider = allowed_cpus(launching_process()); !wider.empty())
      confine_process(wider);
  }
  const Cpus cpus = own_cpus();

  // Containers on one machine have host names of their own, and still share its cores.
  const std::string claim =
      fmt::format("{} {}", read_word("/proc/sys/kernel/random/boot_id"), cpus);
  const std::vector<std::string> claims = job.exchange(claim);
  const auto sharers = static_cast<int>(std::ranges::count(claims, claim));
  const auto index =
      static_cast<int>(std::count(claims.begin(), claims.begin() + job.rank(), claim));

  // $OMP_NUM_THREADS is often the whole allocation's count, which its ranks cannot each have.
  int fewest = default_threads();
  if (sharers > 1) fewest = std::clamp(usable_cores() / sharers, 1, fewest);
  for (const std::string& other : job.exchange(std::to_string(fewest))) {
    fewest = std::min(fewest, std::stoi(other));
  }
  if (threads_ == 0) threads_ = fewest;

  std::vector<int> own;
  for (const Core& core : share_of_cores(cores_of(cpus), sharers, index, threads_)) {
    own.insert(own.end(), core.begin(), core.end());
  }
  confine_process(own);
}

OwnCores::~OwnCores() {
  try {
    end_confinement();
  } catch (const std::exception&) {
    // The process stays on its share.
  }
}

}  // namespace tiercel
