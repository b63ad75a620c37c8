"""Where progress goes: a live bar on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tiercel.console.display import Display, PlainDisplay


@contextmanager
def open_display() -> Iterator[Display]:
    if sys.stderr is None:
        yield Display()
        return
    if sys.stderr.isatty():
        from tiercel.console.terminal import TerminalDisplay

        terminal = TerminalDisplay()
        if terminal.can_animate:
            try:
                yield terminal
            finally:
                terminal.show(None)
            return
    yield PlainDisplay()
