"""Signals that end a command. A training run saves first."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType

from tiercel.errors import EXIT_OUT_OF_TIME, Paused, PausedByCtrlC

Handler = Callable[[int, FrameType | None], object]

STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
"""Besides Ctrl-C. Schedulers announce the end of a job by one of the last three."""


@dataclass(frozen=True)
class Ending:
    """How the engine's run ended, in a form that can pass between processes."""

    signal: int = 0
    out_of_time: bool = False
    had_finished: bool = False


def is_alive(process: int) -> bool:
    return os.path.exists(f"/proc/{process}/exe")


class StopSignals:
    """Until the first step there is nothing to save, and a signal ends the run at once."""

    def __init__(self) -> None:
        self.received = 0
        self.is_training = False
        self.wants_checkpoint = False
        self._exit: BaseException | None = None
        self.neighbours: list[int] = []
        """The processes of this host's ranks. If one dies, the launcher signals the others."""

    def handle(self, at_once: Handler, number: int, frame: FrameType | None) -> None:
        is_insistent = number == signal.SIGINT and self.received != 0
        can_save = self.is_training and all(map(is_alive, self.neighbours))
        if is_insistent or not (self.wants_checkpoint and can_save):
            try:
                at_once(number, frame)
            except BaseException as error:
                self._exit = error
                raise
        self.received = self.received or number

    def insist(self) -> None:
        """The engine takes a first exception for a mishap, and saves. A second one ends it."""
        if self._exit is not None:
            raise self._exit

    def pass_on(self, ending: Ending) -> None:
        """Raises what stopped the run, or a signal that came too late to stop it."""
        number = self.received or ending.signal
        if number == signal.SIGINT:
            raise PausedByCtrlC
        if number or ending.out_of_time:
            raise Paused(128 + number if number else EXIT_OUT_OF_TIME)


def unwind(number: int, _frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_IGN)  # Launchers repeat it, which would cut this short.
    raise SystemExit(128 + number)


@contextmanager
def _replacing(number: int, expected: object, handler: Handler) -> Iterator[None]:
    """Leaves alone a signal that the program handles or ignores."""
    with ExitStack() as restore:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(number) == expected:
            restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Turns the signals that end a job into SystemExit, so that its scratch is removed."""
    with ExitStack() as restore:
        for number in STOP_SIGNALS:
            restore.enter_context(_replacing(number, signal.SIG_DFL, unwind))
        yield


@contextmanager
def handling_signals() -> Iterator[StopSignals]:
    stops = StopSignals()
    at_once: dict[int, Handler] = dict.fromkeys(STOP_SIGNALS, unwind)
    at_once[signal.SIGINT] = signal.default_int_handler
    with unwinding_on_signals(), ExitStack() as restore:
        for number, handler in at_once.items():
            restore.enter_context(_replacing(number, handler, partial(stops.handle, handler)))
        yield stops
