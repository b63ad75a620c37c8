"""Runs the `tiercel` command in a process of its own, and measures its peak resident memory."""

import re
import subprocess
import sys
from dataclasses import dataclass

MIB = 2**20

# A process inherits the peak of the one that starts it, so a small one stands in between.
_LAUNCHER = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print()
print(os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024)
"""


@dataclass
class Finished:
    returncode: int
    stderr: str
    peak_bytes: int
    stdout: str


def train_arguments(model, data, **options):
    """The command line for what `tiercel.train` would be given."""
    arguments = ["train", model, data]
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        for item in value if isinstance(value, list) else [value]:
            arguments += [flag] if item is True else [flag, item]
    return arguments


def run_measured(arguments):
    command = [sys.executable, "-m", "tiercel", *map(str, arguments)]
    launcher = [sys.executable, "-I", "-S", "-c", _LAUNCHER]
    result = subprocess.run(launcher + command, capture_output=True, text=True, check=True)
    stdout, _, outcome = result.stdout[:-1].rpartition("\n")
    returncode, peak_bytes = map(int, outcome.split())
    return Finished(returncode, result.stderr, peak_bytes, stdout)


def advised_bytes(finished):
    """The budget that a refusal names."""
    advice = re.findall(r"--memory\s+(\d+)MiB", finished.stderr)
    assert finished.returncode == 2 and advice, finished.stderr
    return int(advice[-1]) * MIB


def run_at_smallest_budget(arguments):
    """Takes the advice of the one refusal of 1 MiB. Returns the run and its budget in bytes."""
    budget = advised_bytes(run_measured([*arguments, "--memory", "1MiB"]))
    finished = run_measured([*arguments, "--memory", budget])
    assert finished.returncode == 0, finished.stderr
    return finished, budget
