"""Tasks of a launcher that Tiercel does not know never train into one folder."""

import platform
import sys

import pytest

import jobs
from small_run import FOR_EVER, beside_slurm

FLOCK_CALLS = {"x86_64": 73, "aarch64": 32}
# A seccomp filter makes flock fail with ENOSYS, as it does on Lustre without the flock option.
WITHOUT_FLOCK = """
import ctypes, errno, os, struct, sys
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, int(sys.argv[1]))]
steps += [(0x06, 0, 0, 0x50000 | errno.ENOSYS), (0x06, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, program, 0, 0) == 0
os.execv(sys.argv[2], sys.argv[2:])
"""


def starter(has_flock):
    without_flock = [sys.executable, "-c", WITHOUT_FLOCK, FLOCK_CALLS[platform.machine()]]
    return [] if has_flock else without_flock


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_second_task_is_refused(small_run, has_flock):
    start = starter(has_flock)
    with small_run.training(start + small_run.command(steps=FOR_EVER, threads=1)) as (first, _):
        second = jobs.run(start + small_run.command(overwrite=True))
        assert second.returncode == 2 and "another run is writing" in second.stderr
        assert first.poll() is None


@pytest.mark.parametrize("has_flock", [True, pytest.param(False, marks=beside_slurm)])
def test_a_killed_runs_lock_keeps_nobody_out(small_run, has_flock):
    start = starter(has_flock)
    with small_run.training(start + small_run.command(steps=FOR_EVER, threads=1)) as (first, _):
        first.kill()
        first.wait()
    assert (small_run.out / ".tiercel-lock").exists()
    second = jobs.run(start + small_run.command(overwrite=True))
    assert second.returncode == 0, second.stderr
