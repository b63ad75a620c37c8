"""By when a run has to have ended."""

import os
import time
from contextlib import suppress

from tiercel.options.checkpoints import CheckpointOptions
from tiercel.ranks.job import is_first_process
from tiercel.values import duration

SQUEUE_SECONDS = 20


def find_deadline(options: CheckpointOptions) -> float | None:
    """In seconds of the Unix clock. Call it as the run starts."""
    if options.time_limit is not None:
        return time.time() + options.time_limit if options.time_limit else None
    if options.save_every == 0 or not is_first_process():
        return None
    with suppress(ValueError):
        if end := os.environ.get("SLURM_JOB_END_TIME"):
            return time.time() + duration(max(0, int(end) - round(time.time())))
        if (job := os.environ.get("SLURM_JOB_ID", "")).isdigit():
            return time.time() + _seconds_left(job)
    return None


def _seconds_left(job: str) -> float:
    """Older versions of Slurm leave the variable unset. Raises ValueError if there is no limit."""
    import subprocess

    command = ["squeue", "--noheader", "--format=%A %L", f"--jobs={job}"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=SQUEUE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ValueError("Slurm does not answer") from error
    # The number of an array's last task also stands for the whole array.
    (left,) = (line.split()[-1] for line in answer.stdout.splitlines() if line.split()[:1] == [job])
    return duration(f"0:{left:0>5}" if left.count(":") == 1 else left)
