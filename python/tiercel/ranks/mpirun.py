"""Starts the system's mpirun for ranks on this host alone."""

import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import IO

from tiercel import _engine
from tiercel.ranks.link import SHIELDED_SIGNALS

# mpirun would take the hosts and the slots of a scheduler's whole allocation from these.
SCHEDULER_PREFIXES = ("SLURM_", "PBS_", "LSB_", "LSF_", "SGE_", "PE_HOSTFILE", "HYDRA_", "PMI_")
# A shell that srun started may hold the address of its PMIx server.
PMIX_PREFIX, PMIX_SETTING_PREFIX = "PMIX_", "PMIX_MCA_"

LOCAL_SETTINGS = {
    # Open MPI
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_odls_base_sigkill_timeout": "2",  # Twice this to clean up after a rank's death.
    # MPICH
    "UCX_TLS": "self,sm",
    # Searching for GPUs and displays takes time and memory in every process.
    "HWLOC_PLUGINS_PATH": os.devnull,
}
OPEN_MPI_FLAGS = ("--oversubscribe", "--bind-to", "none")
MPICH_FLAGS = ("-launcher", "fork", "-localhost", "127.0.0.1", "-disable-auto-cleanup")


def start(ranks: int, command: Sequence[str], log: IO[bytes]) -> subprocess.Popen[bytes]:
    """In a session of its own, so that Ctrl-C reaches only the caller, who stops the ranks."""
    launcher = _engine.mpi_launcher()
    flags = MPICH_FLAGS if "hydra" in launcher.name else OPEN_MPI_FLAGS
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith((*SCHEDULER_PREFIXES, PMIX_PREFIX))
        or name.startswith(PMIX_SETTING_PREFIX)
    }
    environment |= LOCAL_SETTINGS | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    users_preload = "LD_PRELOAD=" + environment.get("LD_PRELOAD", "")

    with ExitStack() as cleanup:
        # Passed as a descriptor, because LD_PRELOAD cannot name a path that has a space in it.
        # It must not have the number of a standard stream that is closed.
        with (_engine.mpi_module_folder() / "libtiercel_loopback.so").open("rb") as library:
            loopback = fcntl.fcntl(library, fcntl.F_DUPFD_CLOEXEC, 3)
        cleanup.callback(os.close, loopback)
        earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED_SIGNALS)
        cleanup.callback(signal.pthread_sigmask, signal.SIG_SETMASK, earlier_mask)
        return subprocess.Popen(
            [launcher, *flags, "-n", str(ranks), "env", users_preload, *command],
            env=environment | {"LD_PRELOAD": f"/proc/self/fd/{loopback}"},
            pass_fds=[loopback],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
