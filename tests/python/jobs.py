"""Starts real MPI jobs for the tests, and watches their processes.

Run as a script under a launcher, it is a rank that makes the calls listed in a JSON file.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import tiercel
from tiercel import _engine
from tiercel.ranks import mpirun

TIERCEL = [sys.executable, "-m", "tiercel"]
PATIENCE_SECONDS = 120


def launcher(ranks, *flags):
    """The start of a command as a user's mpirun would run it, but kept off the network."""
    program = _engine.mpi_launcher()
    crowded = ("--oversubscribe",) if ranks > _engine.usable_cores() else ()  # It ends binding too.
    own_flags = ("-localhost", "127.0.0.1") if "hydra" in program.name else crowded
    return [
        *("env", f"LD_PRELOAD={_engine.mpi_module_folder() / 'libtiercel_loopback.so'}"),
        *(f"{name}={value}" for name, value in mpirun.LOCAL_SETTINGS.items() if "kill" not in name),
        *(program, *own_flags, *flags, "-n", ranks, "env", "-u", "LD_PRELOAD"),
    ]


def run(command, seconds=PATIENCE_SECONDS, **environment):
    with started(command, **environment) as process:
        stdout, stderr = process.communicate(timeout=seconds)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


@contextmanager
def started(command, **environment):
    """A command in a process group of its own, as a shell would start it."""
    with subprocess.Popen(
        ["env", "--default-signal=INT", *map(str, command)],  # Background jobs inherit it ignored.
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            for leftover in family_of(process.pid) if process.poll() is None else []:
                with suppress(ProcessLookupError):
                    os.kill(leftover, signal.SIGKILL)


def train_in_one_job(start, calls, folder):
    """Makes many calls of `tiercel.train` in one job, since starting processes takes the longest.

    `calls` maps a name to the arguments, among which "env" sets variables and "rank 1" changes
    arguments on that rank. Returns, by name, what each rank got: None, or its error as text.
    """
    listing = folder / "calls.json"
    listing.write_text(json.dumps(calls, default=str))
    result = run([*start, sys.executable, __file__, listing], PATIENCE_SECONDS + 20 * len(calls))
    assert result.returncode == 0, result.stderr
    by_rank = [json.loads(path.read_text()) for path in sorted(folder.glob("calls.rank*"))]
    return {name: [errors[name] for errors in by_rank] for name in calls}


def _make_calls(listing):
    rank = _engine.find_launch().task
    errors = {}
    for name, call in json.loads(listing.read_text()).items():
        arguments = {key: value for key, value in call.items() if not key.startswith("rank ")}
        arguments |= call.get(f"rank {rank}", {})
        variables = arguments.pop("env", {})
        os.environ.update(variables)
        try:
            tiercel.train(**arguments)
            errors[name] = None
        except (tiercel.UserError, tiercel.RunError) as error:
            errors[name] = f"{type(error).__name__}: {error}"
        for variable in variables:
            del os.environ[variable]
    listing.with_suffix(f".rank{rank:02}").write_text(json.dumps(errors))


def wait_until(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)


def read_proc(process, name):
    """A file of /proc, or nothing if the process has gone."""
    try:
        return Path(f"/proc/{process}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def status_of(process):
    return dict(line.split(":\t", 1) for line in read_proc(process, "status").splitlines())


def is_running(process):
    return status_of(process).get("State", "Z")[0] not in "ZX"


def family_of(process):
    """A process and all that descend from it."""
    parents = {
        int(path.name): status_of(path.name).get("PPid") for path in Path("/proc").glob("[0-9]*")
    }
    family = [process]
    for member in family:
        family += [child for child, parent in parents.items() if parent == str(member)]
    return family


def ranks_of(process):
    """The process ids of a job's ranks, by rank."""
    ranks = {}
    for member in family_of(process):
        for variable in read_proc(member, "environ").split("\0"):
            name, _, value = variable.partition("=")
            if name in ("OMPI_COMM_WORLD_RANK", "PMI_RANK"):
                ranks[int(value)] = member
    return ranks


if __name__ == "__main__":
    _make_calls(Path(sys.argv[1]))
