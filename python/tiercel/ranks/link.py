"""The connection between a local rank and the process that started it.

It carries what mpirun would garble or lose: the options, the progress bar and the error's kind.
Its end tells either side at once that the other is gone, however that happened.
"""

import math
import os
import signal
import socket
import struct
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from tiercel.console.display import Status
from tiercel.console.stopping import STOP_SIGNALS, Ending
from tiercel.eval_result import EvalResult

SHIELDED_SIGNALS = (signal.SIGINT, *STOP_SIGNALS)
"""Slurm and systemd signal every process, and mpirun would kill the ranks before they have saved.
So it starts with these blocked. Its ranks may inherit that, and unblock them."""


@dataclass(frozen=True)
class Shown:
    """A call of one of Display's methods."""

    method: str
    argument: str | Status | None


@dataclass(frozen=True)
class Joined:
    """From now on, the ranks watch each other."""


@dataclass(frozen=True)
class Started:
    """From now on, there is something to save."""


@dataclass(frozen=True)
class SaveAndStop:
    """The parent has received this signal."""

    signal: int


@dataclass(frozen=True)
class Finished:
    step: int
    loss: float
    ending: Ending
    evaluation: EvalResult | None = None
    plan_json: str = ""
    routers: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Failed:
    exit_code: int
    message: str
    is_echo: bool


@dataclass(frozen=True)
class Peer:
    connection: Connection
    process: int


def listen(name: str, backlog: int) -> socket.socket:
    """The address is abstract, so it leaves no file behind, whatever kills its owner."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("\0" + name)
    listener.listen(backlog)
    return listener


def accept(listener: socket.socket, seconds: float) -> Peer | None:
    """A message that stands still halfway for `seconds` ends in BlockingIOError."""
    end = listener.accept()[0]
    limit = struct.pack("ll", math.ceil(min(seconds, 2**31)), 0)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        end.setsockopt(socket.SOL_SOCKET, option, limit)
    return _own_users(end)


def connect(name: str) -> Peer | None:
    end = socket.socket(socket.AF_UNIX)
    return _own_users(end) if end.connect_ex("\0" + name) == 0 else None


def _own_users(end: socket.socket) -> Peer | None:
    """Anyone on the host can reach an abstract address, and messages are pickles."""
    layout = struct.Struct("iII")
    with end:
        process, user, _ = layout.unpack(
            end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
        )
        end.setblocking(True)
        return Peer(Connection(end.detach()), process) if user == os.geteuid() else None
