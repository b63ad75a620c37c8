"""`--ranks N`: starts ranks on this host, shows their progress and ends as they do."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from socket import socket
from typing import IO

from tiercel import _engine
from tiercel.errors import RunError, error_for
from tiercel.ranks import link, mpirun
from tiercel.ranks.job import Task, name_signal, resident_bytes_of
from tiercel.reporting.reporter import Reporter

POLL_SECONDS = 0.1
LONGEST_GAP_SECONDS = 1
STOP_SECONDS = 10
LOG_TAIL_BYTES = 2000
GROWTH_BYTES = 2 * 2**20


def run_on_local_ranks(
    task: Task, ranks: int, values: dict[str, object], reporter: Reporter
) -> None:
    """Runs with `values`, the engine's options, and leaves the outcome in `reporter`."""
    address = f"tiercel-{os.urandom(12).hex()}"
    with link.listen(address, ranks) as listener, tempfile.TemporaryFile() as log:
        command = [sys.executable, "-P", "-m", "tiercel.ranks", address]
        team = _Team(_engine.peer_timeout_seconds(), mpirun.start(ranks, command, log))
        try:
            outcome = team.follow(reporter) if team.gather(listener, ranks, task, values) else None
        except BaseException as error:
            reporter.stops.insist()
            if reporter.stops.is_training and reporter.stops.wants_checkpoint:
                team.let_save()  # As one process does, when the program's own handler raises.
                error.add_note("The ranks were asked to save first. Continue with resume=True.")
            raise
        finally:
            listener.close()
            team.stop()
        if outcome is None:
            raise RunError(team.explain_loss(log))
    if isinstance(outcome, link.Failed):
        raise error_for(outcome.exit_code, outcome.message)
    reporter.step, reporter.loss, reporter.ending = outcome.step, outcome.loss, outcome.ending
    reporter.evaluation, reporter.routers = outcome.evaluation, outcome.routers
    reporter.plan_json = outcome.plan_json


class _Patience:
    """Runs out after some seconds, not counting time for which this process was suspended."""

    def __init__(self, seconds: float) -> None:
        self.seconds = self._left = seconds
        self._asked_at = time.monotonic()

    def has_run_out(self) -> bool:
        now = time.monotonic()
        self._left -= min(now - self._asked_at, LONGEST_GAP_SECONDS)
        self._asked_at = now
        return self._left < 0


class _Team:
    def __init__(self, silence_seconds: float, launcher: subprocess.Popen[bytes]) -> None:
        self._silence_seconds = silence_seconds
        self._launcher = launcher
        self._ranks: dict[int, link.Peer] = {}
        self._lost_rank: int | None = None
        self._asked_to_stop = False
        self._suspended: dict[int, _Patience] = {}

    def gather(self, listener: socket, ranks: int, task: Task, values: dict[str, object]) -> bool:
        """Gives the ranks their work once all have called in. Returns whether they did."""
        launchers = {self._launcher.pid}  # Some start their ranks through a daemon.
        # Python may be slow to load, but then it is so for all.
        patience = _Patience(max(_engine.collective_timeout_seconds(), self._silence_seconds))
        with suppress(EOFError, ConnectionError):
            while len(self._ranks) < ranks and self._launcher.poll() is None:
                if parent := self._admit(listener):
                    launchers.add(parent)
                    patience = _Patience(self._silence_seconds)
                elif patience.has_run_out():
                    missing = min(set(range(ranks)) - self._ranks.keys())
                    raise self._missed_start(missing, patience.seconds)
            if len(self._ranks) == ranks:
                held = sum(map(resident_bytes_of, launchers)) + _engine.resident_bytes()
                work = task, values | {"outside_bytes": held + GROWTH_BYTES}
                for rank, peer in self._ranks.items():
                    try:
                        peer.connection.send(work)
                    except BlockingIOError:
                        raise self._missed_start(rank, self._silence_seconds) from None
                return True
        return False

    def _admit(self, listener: socket) -> int | None:
        """If a rank calls in, returns the process that started it."""
        if wait([listener], POLL_SECONDS) and (
            peer := link.accept(listener, self._silence_seconds)
        ):
            with suppress(BlockingIOError):
                rank, parent = peer.connection.recv()
                self._ranks[rank] = peer
                return int(parent)
        return None

    def follow(self, reporter: Reporter) -> link.Finished | link.Failed | None:
        """Returns the job's outcome, or None if a process died without giving one."""
        running = {peer.connection: rank for rank, peer in self._ranks.items()}
        outcome = None
        have_joined = False
        stragglers: _Patience | None = None
        while running and not (stragglers and stragglers.has_run_out()):
            ready = wait(running, POLL_SECONDS)
            if not have_joined:
                self._watch_start()
            if reporter.stops.received:
                self._ask_to_stop(reporter.stops.received)
            code = self._launcher.poll()
            if code is not None and (code < 0 or not ready):
                return None
            for connection in [connection for connection in running if connection in ready]:
                try:
                    message = connection.recv()
                except (EOFError, OSError):
                    self._lost_rank = running[connection]
                    return None
                if isinstance(message, link.Shown):
                    getattr(reporter.display, message.method)(message.argument)
                elif isinstance(message, link.Joined):
                    have_joined = True
                elif isinstance(message, link.Started):
                    reporter.stops.is_training = True
                elif isinstance(message, link.Failed) and not message.is_echo:
                    return message
                elif running.pop(connection) == 0 or outcome is None:
                    outcome = message
                    if isinstance(outcome, link.Finished):  # So all ranks have done their work.
                        stragglers = _Patience(self._silence_seconds)
        return outcome

    def _watch_start(self) -> None:
        """Inside MPI_Init the ranks cannot tell which of them is missing."""
        self._suspended = {
            rank: self._suspended.get(rank) or _Patience(self._silence_seconds)
            for rank, peer in self._ranks.items()
            if _is_suspended(peer.process)
        }
        for rank, patience in self._suspended.items():
            if patience.has_run_out():
                raise self._missed_start(rank, patience.seconds)

    def _missed_start(self, rank: int, seconds: float) -> RunError:
        variable = "TIERCEL_PEER_TIMEOUT" if self._ranks else "TIERCEL_COLLECTIVE_TIMEOUT"
        return RunError(
            f"rank {rank} has given no sign of life for {seconds:g} s while starting. It is "
            f"suspended, or very slow to load. {variable} sets how many seconds to wait."
        )

    def _ask_to_stop(self, number: int) -> None:
        """Asks every rank, so that each can cut its step short."""
        if not self._asked_to_stop:
            self._asked_to_stop = True
            for peer in self._ranks.values():
                with suppress(OSError):
                    peer.connection.send(link.SaveAndStop(number))

    def let_save(self) -> None:
        """Waits for the first rank to leave, which none does before all have saved."""
        self._ask_to_stop(signal.SIGTERM)
        connections = [peer.connection for peer in self._ranks.values()]
        while ready := wait(connections):
            if not all(_discard_message(each) for each in connections if each in ready):
                return

    def stop(self) -> None:
        """Tells the ranks that still run to clean up and exit, and kills those that do not."""
        alive = {peer.connection: peer.process for peer in self._ranks.values()}
        deadline = time.monotonic() + STOP_SECONDS
        try:
            for connection in alive:
                with suppress(OSError):
                    connection.send(None)
            while alive and time.monotonic() < deadline:
                ready = wait(alive, POLL_SECONDS)
                for connection in [connection for connection in alive if connection in ready]:
                    if not _discard_message(connection):
                        del alive[connection]
        finally:  # Also at a second Ctrl-C.
            for process in alive.values():
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
            for peer in self._ranks.values():
                peer.connection.close()
            with suppress(subprocess.TimeoutExpired):
                self._launcher.wait(STOP_SECONDS)
            self._launcher.kill()
            self._launcher.wait()

    def explain_loss(self, log: IO[bytes]) -> str:
        code = self._launcher.returncode
        if code < 0 and self._lost_rank is None:
            return f"mpirun was killed by {name_signal(-code)}."
        log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
        lines = log.read().decode(errors="replace").splitlines()
        said = "\n".join(line for line in lines if line.strip("-= "))
        if self._lost_rank is not None and (code == 128 + signal.SIGKILL or "(signal 9)" in said):
            return (
                f"rank {self._lost_rank} was killed by SIGKILL. If the system ran out of memory, "
                "give a smaller --memory."
            )
        event = (
            "the ranks did not start" if self._lost_rank is None else f"rank {self._lost_rank} died"
        )
        return f"{event}. mpirun said:\n{said}" if said else f"{event}."


def _is_suspended(process: int) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b") ")[2][:1] in (b"T", b"t")
    except OSError:
        return False


def _discard_message(connection: Connection) -> bool:
    """Returns False once the other end is gone. Ctrl-C may have left a message half read."""
    try:
        return bool(os.read(connection.fileno(), 2**16))
    except OSError:
        return False
