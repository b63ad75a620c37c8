"""The progress bar. Only a terminal pays for importing rich."""

import time
from contextlib import suppress

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tiercel.console.display import Display, Status, printable
from tiercel.console.error_stream import error_stream

REDRAW_SECONDS = 0.2
BAR_WIDTHS = (8, 40)


class TerminalDisplay(Display):
    """Everything is passed to rich as Text, so that no name is read as markup."""

    def __init__(self) -> None:
        self._console = Console(file=error_stream())
        self._live: Live | None = None
        self._drawn_label = ""
        self._drawn_at = 0.0

    @property
    def can_animate(self) -> bool:
        return self._console.is_interactive

    def say(self, text: str) -> None:
        line = Text(printable(text))
        line.highlight_regex(r"^warning:", "yellow")
        with suppress(OSError):  # A run outlives its terminal under nohup.
            self._console.print(line, soft_wrap=True)

    def show(self, status: Status | None) -> None:
        with suppress(OSError):
            if status is not None:
                self._draw(status)
            elif self._live is not None:
                live, self._live = self._live, None
                live.stop()

    def _draw(self, status: Status) -> None:
        now = time.monotonic()
        if status.label == self._drawn_label and now - self._drawn_at < REDRAW_SECONDS:
            return
        self._drawn_label, self._drawn_at = status.label, now
        if self._live is None:
            self._live = Live(
                console=self._console, auto_refresh=False, transient=True, redirect_stdout=False
            )
            self._live.start()
        self._live.update(self._render(status), refresh=True)

    def _render(self, status: Status) -> Group:
        room = self._console.width - len(status.label) - len(status.figures) - 4
        bar = ProgressBar(1, status.fraction, width=min(max(room, BAR_WIDTHS[0]), BAR_WIDTHS[1]))
        line = Table.grid(padding=(0, 2))
        line.add_row(Text(status.label, "bold"), bar, Text(status.figures))
        return Group(line, *(Text("  " + printable(note), "dim") for note in status.notes))
