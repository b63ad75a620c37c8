"""Standard error, which a stopped terminal, a dead connection or an unread pipe may block."""

import os
import sys
from collections import deque
from contextlib import suppress
from threading import Thread
from typing import TextIO, cast

PATIENCE_SECONDS = 1
MOST_WAITING_TEXTS = 1000


class Relay:
    """Writes on a thread, so that a run goes on, and answers signals, while nobody reads."""

    def __init__(self, stream: TextIO) -> None:
        self.encoding, self.fileno, self.isatty = stream.encoding, stream.fileno, stream.isatty
        self._waiting: deque[bytes] = deque(maxlen=MOST_WAITING_TEXTS)
        self._writer: Thread | None = None

    def write(self, text: str) -> int:
        self._waiting.append(text.encode(self.encoding, "backslashreplace"))
        if self._writer is None or not self._writer.is_alive():
            self._writer = Thread(target=self._pass_on, daemon=True)
            self._writer.start()
            self._writer.join(PATIENCE_SECONDS)
        return len(text)

    def flush(self) -> None:
        """Nothing is held back from a reader that keeps up."""

    def wait_for_reader(self) -> None:
        if self._writer is not None:
            self._writer.join()
        self._pass_on()

    def _pass_on(self) -> None:
        # Python cannot exit while a thread holds the lock of the stream's own buffer.
        while self._waiting:
            rest = self._waiting.popleft()
            with suppress(OSError, ValueError):
                while rest:
                    rest = rest[os.write(self.fileno(), rest) :]


_relay = Relay(sys.__stderr__) if sys.__stderr__ else None


def error_stream() -> TextIO:
    """A stream that the program has put in its place, as a notebook does, is used as it is."""
    return cast(TextIO, _relay) if sys.stderr is sys.__stderr__ else sys.stderr


def wait_for_reader() -> None:
    if _relay is not None:
        _relay.wait_for_reader()
