"""By when a run has to have ended."""

import os
import time
from contextlib import suppress

from tiercel.options.checkpoints import CheckpointOptions
from tiercel.options.values import duration
from tiercel.ranks.job import is_first_process

SQUEUE_SECONDS = 20


def find_deadline(options: CheckpointOptions) -> float | None:
    """In seconds of the Unix clock. Call it as the run starts."""
    if options.time_limit is not None:
        return time.time() + options.time_limit if options.time_limit else None
    if options.save_every == 0 or not is_first_process():
        return None
    # The variable may be another job's, or older than an extension, so Slurm itself comes first.
    if (job := os.environ.get("SLURM_JOB_ID", "")).isdigit() and (left := _ask_time_left(job)):
        with suppress(ValueError):
            return time.time() + duration(f"0:{left:0>5}" if left.count(":") == 1 else left)
        return None  # Such as UNLIMITED.
    with suppress(ValueError):
        seconds = int(os.environ.get("SLURM_JOB_END_TIME", "")) - round(time.time())
        if seconds > 0:  # A job that outlives its end has another.
            return time.time() + duration(seconds)
    return None


def _ask_time_left(job: str) -> str | None:
    """In squeue's words, or None if it does not know the job."""
    import subprocess

    command = ["squeue", "--noheader", "--states=RUNNING", "--format=%A %L", f"--jobs={job}"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=SQUEUE_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    # The number of an array's last task also stands for the whole array.
    rows = map(str.split, answer.stdout.splitlines())
    return next((row[-1] for row in rows if row[:1] == [job]), None)
