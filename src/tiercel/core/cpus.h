#pragma once

#include <sys/types.h>

#include <vector>

// Under OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY, an OpenMP runtime binds the thread that
// loads it to the first of its places. Every thread and process started from there inherits that
// one core. Tiercel takes the places together as its own, and lets the kernel spread its threads.

namespace tiercel {

/// Hardware threads by the kernel's numbers, in rising order.
using Cpus = std::vector<int>;

/// Where a process may run, or for 0 the calling thread. Empty if the kernel does not say.
Cpus allowed_cpus(pid_t process);

/// Where the calling thread could run if OpenMP had not bound it.
Cpus own_cpus();

/// Frees the calling thread of OpenMP's binding. Call it before starting threads or processes.
void use_own_cpus();

/// For each thread of an OpenMP team: moves it to the CPUs that were last used. It makes a system
/// call only when those have changed.
void leave_openmp_place();

/// Binds every thread to `cpus`, which are the process's own until the confinement ends.
void confine_process(const Cpus& cpus);
/// Gives every thread the CPUs that the process had before.
void end_confinement();

}  // namespace tiercel
