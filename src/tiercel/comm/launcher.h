#pragma once

#include <optional>
#include <string>

namespace tiercel {

/// What mpirun or srun told a process that it started.
struct Launch {
  std::string launcher;  ///< Its name, for messages.
  int task = 0;
  int tasks = 1;           ///< 0 if the launcher tells only MPI.
  bool serves_mpi = true;  ///< False if it left MPI no way to find the other tasks.
};

/// Reads the environment. A batch script, or a shell in an allocation, is no task of a launcher.
std::optional<Launch> find_launch();

}  // namespace tiercel
