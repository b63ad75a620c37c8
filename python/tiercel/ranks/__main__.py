"""A rank that `--ranks` started. It gets its work from the parent, and prints nothing itself."""

import gc
import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from tiercel import _engine
from tiercel.console.display import Display, Status
from tiercel.console.stopping import StopSignals, handling_signals
from tiercel.errors import EXIT_FAILURE, exit_code_of
from tiercel.files import scratch
from tiercel.ranks import link
from tiercel.ranks.job import RankReporter, Task, is_echo, joined, run_as_rank

LAST_RESORT_SECONDS = 20
LOOK_SECONDS = 0.1


class ParentsDisplay(Display):
    def __init__(self, parent: Connection) -> None:
        self._parent = parent

    def say(self, text: str) -> None:
        self.tell(link.Shown("say", text))

    def show(self, status: Status | None) -> None:
        self.tell(link.Shown("show", status))

    def log(self, status: Status) -> None:
        self.tell(link.Shown("log", status))

    def tell(
        self, message: link.Shown | link.Joined | link.Started | link.Finished | link.Failed
    ) -> None:
        with suppress(OSError):
            # A parent that is suspended, or whose output is held up, pauses the job and no more.
            while not select.select([], [self._parent], [], LOOK_SECONDS)[1]:
                _engine.note_progress()
            self._parent.send(message)


class LocalReporter(RankReporter):
    def __init__(self, parent: Connection, job: _engine.Job, stops: StopSignals) -> None:
        self._parent = ParentsDisplay(parent)
        super().__init__(self._parent, job, stops)

    def started(self, step: int) -> None:
        super().started(step)
        if self._job.rank == 0:
            self._parent.tell(link.Started())


def obey(parent: Connection, stops: StopSignals, orphaned: threading.Event) -> None:
    """Saves and stops when the parent asks for that or dies. Any other message ends the process."""
    try:
        while isinstance(message := parent.recv(), link.SaveAndStop):
            stops.received = stops.received or message.signal
    except (OSError, EOFError):
        orphaned.set()
        if stops.is_training and stops.wants_checkpoint:
            stops.received = stops.received or signal.SIGHUP
            return
    stops.wants_checkpoint = False
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(LAST_RESORT_SECONDS)
    os._exit(EXIT_FAILURE)


def run(parent: Connection, task: Task, values: dict[str, object]) -> link.Finished | link.Failed:
    orphaned = threading.Event()
    try:
        with handling_signals() as stops:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, link.SHIELDED_SIGNALS)
            stops.wants_checkpoint = values.get("save_every") != 0
            threading.Thread(target=obey, args=[parent, stops, orphaned], daemon=True).start()
            with joined() as job:
                ParentsDisplay(parent).tell(link.Joined())
                reporter = LocalReporter(parent, job, stops)
                try:
                    run_as_rank(task, job, values, reporter)
                finally:
                    if orphaned.is_set():  # The parent did not live to remove them.
                        for file in values.keys() & {"tokens", "eval_tokens"}:
                            scratch.remove_if_scratch(Path(str(values[file])))
    except BaseException as error:
        return link.Failed(exit_code_of(error), str(error), is_echo(error))
    return link.Finished(
        reporter.step,
        reporter.loss,
        reporter.ending,
        reporter.evaluation,
        reporter.plan_json,
        reporter.routers,
    )


def main(address: str) -> int:
    launch = _engine.find_launch()
    peer = link.connect(address)
    if peer is None or launch is None:
        return EXIT_FAILURE
    peer.connection.send((launch.task, os.getppid()))
    if (work := peer.connection.recv()) is None:
        return EXIT_FAILURE  # So that mpirun ends a rank that never called in.
    outcome = run(peer.connection, *work)
    for number in link.SHIELDED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    ParentsDisplay(peer.connection).tell(outcome)
    # The parent has the outcome. Any other code would only make mpirun pause and kill.
    return 0


if __name__ == "__main__":
    gc.freeze()  # Spares each collection a walk over the modules.
    sys.exit(main(sys.argv[1]))
