#include "tiercel/comm/launcher.h"

#include <fmt/core.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>

namespace tiercel {
namespace {

bool is_set(const char* variable) { return std::getenv(variable) != nullptr; }

std::optional<int> read_count(const char* variable) {
  const char* text = std::getenv(variable);
  if (text == nullptr) return std::nullopt;
  int value = 0;
  const char* end = text + std::strlen(text);
  const auto parsed = std::from_chars(text, end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end || value < 0) return std::nullopt;
  return value;
}

std::optional<Launch> read_launch(const char* launcher, const char* task_variable,
                                  const char* tasks_variable) {
  const int tasks = read_count(tasks_variable).value_or(0);
  if (tasks == 0) return std::nullopt;
  return Launch{launcher, read_count(task_variable).value_or(0), tasks};
}

struct Lineage {
  pid_t parent = 0;
  pid_t session = 0;
  int terminal = 0;
};

std::optional<Lineage> lineage_of(pid_t process) {
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  Lineage lineage;
  std::string skipped;
  fields >> skipped >> lineage.parent >> skipped >> lineage.session >> lineage.terminal;
  return fields ? std::optional(lineage) : std::nullopt;
}

/// The variables of `srun --pty bash` reach all that is started from that shell: commands, batch
/// scripts, and the tasks of another srun. So this looks at the process that Slurm started last.
bool runs_from_slurm_shell() {
  const std::optional<int> task_process = read_count("SLURM_TASK_PID");
  std::optional<Lineage> task = task_process ? lineage_of(*task_process) : std::nullopt;
  if (!task) task = lineage_of(getpid());
  if (!task) return false;

  std::string daemon;  // Such as "slurmstepd: [12.batch]".
  std::getline(std::ifstream(fmt::format("/proc/{}/cmdline", task->parent)), daemon, '\0');
  if (daemon.find(".batch]") != std::string::npos) return true;
  if (!is_set("SLURM_PTY_PORT")) return false;
  if (read_count("SLURM_STEP_NUM_TASKS") == 1) return true;
  // Only an interactive shell gives each command a process group of its own.
  return task->terminal != 0 && getpgrp() != task->session;
}

}  // namespace

std::optional<Launch> find_launch() {
  // In an allocation mpirun starts its daemons with srun, whose variables then count the hosts.
  if (auto launch = read_launch("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")) {
    return launch;
  }
  if (is_set("MPI_LOCALNRANKS")) return read_launch("mpirun", "PMI_RANK", "PMI_SIZE");
  if (is_set("SLURM_STEP_NUM_TASKS") && runs_from_slurm_shell()) return std::nullopt;

  // sbatch sets SLURM_NTASKS too, but only srun sets the count of a step.
  if (auto launch = read_launch("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")) {
    launch->serves_mpi = is_set("PMIX_RANK") || is_set("PMI_RANK") || is_set("PMI_CONTROL_PORT");
    return launch;
  }
  if (auto launch = read_launch("the launcher", "PMI_RANK", "PMI_SIZE")) return launch;
  for (const char* variable : {"PMIX_RANK", "PMI_RANK"}) {
    if (const auto task = read_count(variable)) return Launch{"the launcher", *task, 0};
  }
  return std::nullopt;
}

}  // namespace tiercel
