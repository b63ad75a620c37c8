"""What a display of progress does, and the one that prints plain lines."""

import re
from contextlib import suppress
from dataclasses import dataclass

from tiercel.console.error_stream import error_stream

UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, by which a file's name could command the terminal."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


@dataclass(frozen=True)
class Status:
    label: str
    fraction: float
    figures: str = ""
    notes: tuple[str, ...] = ()


class Display:
    """Shows nothing."""

    def say(self, text: str) -> None:
        """Prints lines that stay."""

    def show(self, status: Status | None) -> None:
        """Replaces the progress bar, where there is one, or removes it."""

    def log(self, status: Status) -> None:
        """Records a status, where there is no progress bar."""


class PlainDisplay(Display):
    def say(self, text: str) -> None:
        with suppress(OSError):  # A closed pipe or a full log is no reason to lose a run.
            print(f"{printable(text)}\n", end="", file=error_stream(), flush=True)

    def log(self, status: Status) -> None:
        self.say("  ".join([status.label, status.figures, *status.notes]))
