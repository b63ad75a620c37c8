"""Tells the other ranks that this one is still downloading or tokenizing.

Libraries do that work and report nothing, so the sign is that the process reads or writes.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tiercel import _engine

LOOK_SECONDS = 0.25
SIGNS_OF_LIFE_THREAD = b"tiercel-comm"


@contextmanager
def transfers_as_progress() -> Iterator[None]:
    ended = threading.Event()

    def watch() -> None:
        before: dict[Path, str] = {}
        while not ended.wait(LOOK_SECONDS):
            now = _transfer_counts("self")
            if now != before or not now:  # A kernel may keep no counts.
                _engine.note_progress()
            before = now

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def _transfer_counts(process: str) -> dict[Path, str]:
    """By thread, those of child processes too. This thread and the ranks' own talk are left out."""
    counts = {}
    with suppress(OSError):
        for thread in Path("/proc", process, "task").iterdir():
            with suppress(OSError):
                is_watcher = int(thread.name) == threading.get_native_id()
                if is_watcher or (thread / "comm").read_bytes().strip() == SIGNS_OF_LIFE_THREAD:
                    continue
                counts[thread] = (thread / "io").read_text()
                for child in (thread / "children").read_text().split():
                    counts |= _transfer_counts(child)
    return counts
