"""Standard output and error, which may be closed, full or gone while a command's work is good."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from tiercel.console.display import printable
from tiercel.errors import RunError

STANDARD_DESCRIPTORS = range(3)


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Around a command. What cannot be written by its end does not change the exit status."""
    # Else a file of the run would take the closed one's number, and get some library's messages.
    while (spare := os.open(os.devnull, os.O_RDWR)) in STANDARD_DESCRIPTORS:
        os.set_inheritable(spare, True)
    os.close(spare)
    sys.stdout, sys.stderr = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    finally:
        _flush_or_drop(sys.stdout)
        _flush_or_drop(sys.stderr)


def present(text: str) -> None:
    """Prints a result that is nowhere else."""
    try:
        print(text, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        pass
    except OSError as error:
        raise RunError(f"cannot write to standard output: {error.strerror}.") from None


def conclude(text: str) -> None:
    """Prints the last words of a command whose result is in files."""
    with suppress(OSError):
        print(printable(text))


def _flush_or_drop(stream: TextIO) -> None:
    try:
        stream.flush()
    except OSError:  # Python would try again as it exits, and then give status 120.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
