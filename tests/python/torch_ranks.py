"""Runs a function on several gloo ranks, which are forked so that none imports PyTorch again."""

import gc
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch._dynamo  # Each rank's first optimizer would import it.
import torch.distributed as dist

LIMIT = timedelta(minutes=5)

# Where there is a GPU, autograd has threads of its own and refuses to run after a fork.
_context = multiprocessing.get_context("spawn" if torch.accelerator.is_available() else "fork")


def run_ranks(count, function, *arguments):
    """What `function(*arguments)` returns on each rank. It must be at the top of a module."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = (count, folder, function, arguments)
        ranks = [_context.Process(target=_rank, args=(rank, *job)) for rank in range(count)]
        for rank in ranks:
            rank.start()
        try:
            _wait_for_end_or_failure(ranks)
            codes = [rank.exitcode for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        errors = [file.read_text() for file in sorted(folder.glob("*.error"))]
        assert codes == [0] * count, "\n".join([f"exit codes {codes}", *errors])
        return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(count)]


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _wait_for_end_or_failure(ranks):
    deadline = time.monotonic() + LIMIT.total_seconds()
    while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
        if any(rank.exitcode for rank in ranks) or not wait(running, deadline - time.monotonic()):
            return


def _rank(rank, count, folder, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # The parent's OpenMP threads did not come along.
    gc.freeze()  # Collecting would copy the parent's heap.
    try:
        store = f"file://{folder}/store"
        dist.init_process_group("gloo", store, LIMIT, world_size=count, rank=rank)
        torch.save(function(*arguments), folder / f"{rank}.pt")
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        raise
