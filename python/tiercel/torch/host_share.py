"""What falls to this rank of a host that it shares with others."""

import functools
import math
import os

import torch

from tiercel import _engine


def host_ranks() -> int:
    """The processes of this job that share this host's memory and disks.

    It asks no other rank, since only some may build an optimizer.
    """
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"):
        if (text := os.environ.get(name, "")).isdecimal():
            return max(1, int(text))
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 1
    hosts = os.environ.get("SLURM_NNODES", "")
    return -(-torch.distributed.get_world_size() // max(1, int(hosts) if hosts.isdecimal() else 1))


def update_threads() -> int:
    """As many as PyTorch has, unless that is only the one thread that torchrun leaves each rank."""
    threads, ranks = torch.get_num_threads(), host_ranks()
    by_launcher = "LOCAL_WORLD_SIZE" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    if threads > 1 or ranks == 1 or not by_launcher:
        return threads
    return _share_of_cores(ranks)


@functools.cache
def _share_of_cores(ranks: int) -> int:
    """A rank that is bound to half of its launcher's cores shares them with half of the ranks."""
    own, launchers = (len(os.sched_getaffinity(process)) for process in (0, os.getppid()))
    sharing = math.ceil(ranks * own / max(own, launchers))
    return max(1, _engine.usable_cores() // sharing)
