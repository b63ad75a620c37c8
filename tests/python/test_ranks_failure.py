"""However a job ends, all of it ends: soon, with one message, and without leaving scratch."""

import os
import re
import signal
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import pytest

import jobs
from measured import train_arguments
from reference import OPTIONS, Case
from tiercel import _engine

PROMISED_SECONDS = 30
IS_OPEN_MPI = "hydra" not in _engine.mpi_launcher().name
# The other launchers kill a dead rank's peers before they can clean up.
IS_OPEN_MPI_4 = _engine.mpi_launcher().name == "orterun"


@dataclass
class Running:
    process: Popen
    family: list[int]
    ranks: dict[int, int]
    folder: Path

    def ending(self):
        """The exit code and the lines about an error, once no process is left."""
        jobs.wait_until(lambda: not any(map(jobs.is_running, self.family)), PROMISED_SECONDS)
        lines = self.process.communicate()[1].splitlines()
        last_step = max(i for i, line in enumerate(lines) if line.startswith(("step", "Writes")))
        return self.process.returncode, lines[last_step + 1 :]

    def scratch(self):
        """One folder for each rank that has not cleaned up."""
        return list((self.folder / "scratch").glob("*"))

    def outputs(self):
        """Without the plan, and the charts that a rank may not have lived to draw."""
        names = [name for name in os.listdir(self.folder / "out") if name != "plan.json"]
        return [name for name in names if "loss.svg" not in name and name != "tensorboard"]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Case.make(tmp_path_factory.mktemp("case"), "llama")


@pytest.fixture
def running(case, tmp_path):
    @contextmanager
    def start(ranks=3, by_launcher=False, flags=(), **environment):
        options = OPTIONS | {
            "steps": 10**6,
            "out": tmp_path / "out",
            "offload": tmp_path / "scratch",
        }
        command = jobs.TIERCEL + train_arguments(case.model, case.data, **options) + [*flags]
        command = jobs.launcher(ranks) + command if by_launcher else [*command, "--ranks", ranks]
        with jobs.started(command, TIERCEL_ARENA="smallest", **environment) as process:
            metrics = tmp_path / "out" / "metrics.jsonl"
            jobs.wait_until(lambda: process.poll() or (metrics.exists() and metrics.stat().st_size))
            assert process.poll() is None, process.stderr.read()
            job = Running(
                process, jobs.family_of(process.pid), jobs.ranks_of(process.pid), tmp_path
            )
            assert len(job.ranks) == len(job.scratch()) == ranks
            try:
                yield job
            finally:
                for orphan in filter(jobs.is_running, job.family):
                    os.kill(orphan, signal.SIGKILL)

    return start


def test_a_killed_rank_stops_the_others(running):
    with running() as job:
        os.kill(job.ranks[1], signal.SIGKILL)
        code, lines = job.ending()
    assert code == 1
    assert len(lines) == 1 and lines[0].startswith("error: rank 1 was killed by SIGKILL")
    if IS_OPEN_MPI_4:
        assert len(job.scratch()) == 1
        assert job.outputs() == ["metrics.jsonl"]


def test_a_killed_rank_stops_the_others_under_a_launcher(running):
    with running(by_launcher=True) as job:
        os.kill(job.ranks[1], signal.SIGKILL)
        code, lines = job.ending()
    assert code != 0
    assert sum(line.startswith("error:") for line in lines) <= 1
    if IS_OPEN_MPI:
        assert len(re.findall(r"rank 1 .*? exited on signal 9", " ".join(lines))) == 1
    if IS_OPEN_MPI_4:
        assert len(job.scratch()) == 1


@pytest.mark.parametrize("by_launcher", [False, True])
def test_a_rank_that_fails_is_named_once(running, by_launcher):
    """Without checkpoints, a signal ends its rank at once."""
    with running(by_launcher=by_launcher, flags=["--save-every", 0]) as job:
        os.kill(job.ranks[2], signal.SIGHUP)
        code, lines = job.ending()
    assert code != 0
    (error,) = (line for line in lines if line.startswith("error:"))
    assert re.fullmatch(r"error: rank 2 on \S+ was stopped by SIGHUP", error)
    assert job.scratch() == []


def test_a_rank_that_stands_still_is_named(running):
    with running(ranks=2, TIERCEL_PEER_TIMEOUT="3") as job:
        os.kill(job.ranks[1], signal.SIGSTOP)
        code, lines = job.ending()
    assert code == 1
    assert len(lines) == 1 and "rank 1 has given no sign of life for 3 s" in lines[0]
    assert len(job.scratch()) <= 1


def test_ctrl_c_stops_all(running):
    with running() as job:
        os.killpg(job.process.pid, signal.SIGINT)
        code, lines = job.ending()
    assert code == 130 and lines[-1].endswith("with --resume.")
    assert job.scratch() == []
    assert sorted(job.outputs()) == ["checkpoints", "metrics.jsonl"]


def test_ranks_save_and_clean_up_after_a_killed_parent(running):
    with running() as job:
        job.process.kill()
        job.ending()
    assert job.scratch() == []
    assert sorted(job.outputs()) == ["checkpoints", "metrics.jsonl"]
    steps = (job.folder / "out" / "metrics.jsonl").read_text().count("\n")
    (checkpoint,) = (job.folder / "out" / "checkpoints").iterdir()
    assert int(checkpoint.name.removeprefix("step-")) == steps


def test_a_killed_mpirun_stops_the_ranks(running):
    with running() as job:
        os.kill(job.family[1], signal.SIGKILL)
        code, lines = job.ending()
    assert code == 1
    assert len(lines) == 1 and lines[0].startswith("error: ")


def listening_addresses(process):
    """In the kernel's hexadecimal."""
    sockets = {
        os.readlink(file) for file in Path(f"/proc/{process}/fd").iterdir() if file.is_socket()
    }
    tables = (jobs.read_proc(process, f"net/{name}") for name in ("tcp", "tcp6"))
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {
        row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    }


@pytest.mark.parametrize("by_launcher", [False, True])
def test_ranks_divide_the_cores_and_stay_off_the_network(running, by_launcher):
    with running(ranks=2, by_launcher=by_launcher) as job:
        first, second = (os.sched_getaffinity(rank) for rank in job.ranks.values())
        addresses = set().union(*map(listening_addresses, job.family))
        job.process.terminate()
        job.ending()
    assert first | second == os.sched_getaffinity(0)
    assert first.isdisjoint(second) or _engine.usable_cores() == 1
    assert addresses <= {"0100007F", "00000000000000000000000001000000"}
