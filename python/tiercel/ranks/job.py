"""A process's part in a job that mpirun or srun started."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from pathlib import Path

from tiercel import _engine
from tiercel.console.display import Display
from tiercel.console.stopping import StopSignals, is_alive
from tiercel.errors import EXIT_INTERRUPTED, UserError, error_for, exit_code_of
from tiercel.reporting.inference import InferenceReporter
from tiercel.reporting.reporter import Reporter

MOST_LOCAL_RANKS = 1024
ECHO_NOTE = "Another rank reports this error."


class Task(Enum):
    """Which of the engine's jobs the ranks are to do."""

    TRAIN = auto()
    EVALUATE = auto()
    PLAN = auto()


class Stopped(SystemExit):
    """A signal ended this rank. Unlike a plain SystemExit, it can name the job's first cause."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


def is_first_process() -> bool:
    """Whether this process speaks for the job, if there is one."""
    launch = _engine.find_launch()
    return launch is None or launch.task == 0


def is_echo(error: BaseException) -> bool:
    return ECHO_NOTE in getattr(error, "__notes__", ())


def count_ranks(asked: int | None, job: _engine.Job | None) -> int:
    """The run's number of ranks, given `--ranks`. Refuses what cannot be started."""
    if launch := _engine.find_launch():
        tasks = job.ranks if job else launch.tasks
        if asked not in (None, tasks):
            raise UserError(
                f"--ranks is {asked}, but {launch.launcher} started {tasks}. "
                "Leave --ranks out: the launcher's count is used."
            )
        return tasks
    if asked is None or asked == 1:
        return 1
    if not 1 <= asked <= MOST_LOCAL_RANKS:
        raise UserError(f"--ranks takes a number from 1 to {MOST_LOCAL_RANKS}, not {asked}.")
    _engine.mpi_launcher()  # A missing MPI is refused before anything is downloaded.
    return asked


@contextmanager
def launched() -> Iterator[_engine.Job | None]:
    """The job of the launcher that started this process, unless it is alone."""
    launch = _engine.find_launch()
    with joined() if launch and launch.tasks != 1 else nullcontext() as job:
        yield job


@contextmanager
def joined() -> Iterator[_engine.Job]:
    """Ends alike on all ranks: an error on one is raised on each, and is an echo on all but one."""
    try:
        job = _engine.Job()
    except UserError as error:
        # A first task that was not told the count of tasks may have noticed nothing.
        if (launch := _engine.find_launch()) and launch.task != 0 and launch.tasks != 0:
            error.add_note(ECHO_NOTE)
        raise
    try:
        yield job
        job.enter_stage("finishing")
        job.exchange("")
    except BaseException as own:
        raise _settle(job, own) from own
    finally:
        job.leave()


def _settle(job: _engine.Job, own: BaseException) -> BaseException:
    verdict = job.fail(exit_code_of(own), _describe(job, own).encode(errors="backslashreplace"))
    common: BaseException
    if isinstance(own, SystemExit):
        common = Stopped(exit_code_of(own), verdict.message)
    elif isinstance(own, KeyboardInterrupt) or verdict.exit_code == EXIT_INTERRUPTED:
        common = KeyboardInterrupt(verdict.message)
    else:
        common = error_for(verdict.exit_code, verdict.message)
    if not verdict.reports:
        common.add_note(ECHO_NOTE)
    return common


def _describe(job: _engine.Job, error: BaseException) -> str:
    place = f"rank {job.rank} on {os.uname().nodename}"
    if isinstance(error, SystemExit):
        return f"{place} was stopped by {name_signal(exit_code_of(error) - 128)}"
    if isinstance(error, UserError) and 0 in job.host_ranks:
        return str(error)
    return f"{place}: {str(error) or type(error).__name__}"


def name_signal(number: int) -> str:
    return signal.Signals(number).name if number in tuple(signal.Signals) else "a signal"


class RankReporter(Reporter):
    """Only the first rank shows progress, but any may warn."""

    def __init__(
        self, display: Display, job: _engine.Job, stops: StopSignals | None = None
    ) -> None:
        super().__init__(display if job.rank == 0 else Display(), stops)
        self._job = job
        self._warnings = Reporter(display)

    def warning(self, message: str) -> None:
        rank = self._job.rank
        self._warnings.warning(f"rank {rank}: {message}" if rank else message)

    def progress(self, phase: str, fraction: float) -> None:
        self._job.throw_if_stopped()  # The next collective may be minutes away.
        self._job.enter_stage(phase)
        super().progress(phase, fraction)


def run_as_rank(
    task: Task, job: _engine.Job, values: dict[str, object], reporter: Reporter
) -> None:
    job.enter_stage("planning")
    threads = values.get("threads")
    own_threads = job.take_cores(threads if isinstance(threads, int) else 0)
    processes = [int(text) for text in job.exchange(str(os.getpid()))]
    reporter.stops.neighbours = list(filter(is_alive, (processes[r] for r in job.host_ranks)))
    values = {"threads": own_threads} | values
    if task is Task.TRAIN:
        values["threads_are_default"] = threads is None
    run_engine(task, values, reporter, job)


def run_engine(
    task: Task, values: dict[str, object], reporter: Reporter, job: _engine.Job | None = None
) -> None:
    ranks = job.communicator() if job else None
    if task is Task.EVALUATE:
        _engine.evaluate(values, InferenceReporter(reporter), ranks)
        return
    if task is Task.PLAN:
        own = _engine.plan(values, reporter.warning, ranks)
        reporter.plan_json = job.exchange(own)[0] if job else own
        return
    with nullcontext() if job and job.rank else reporter.charting(Path(str(values["out"]))):
        _engine.train(values, reporter, ranks)


def resident_bytes_of(process: int) -> int:
    try:
        return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf(
            "SC_PAGESIZE"
        )
    except OSError:
        return 0


def launcher_bytes() -> int:
    """The memory of mpirun, or of its daemon on this host."""
    return resident_bytes_of(os.getppid())
