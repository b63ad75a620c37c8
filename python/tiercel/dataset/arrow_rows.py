"""Arrow files, such as those of a dataset's `save_to_disk`, a batch at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tiercel.budget import MIB
from tiercel.dataset.arrow_tables import Table, opened
from tiercel.dataset.rows import Reading, Row

FILE_MAGIC = b"ARROW1\0\0"


def read_rows(path: Path, reading: Reading) -> Iterator[Row]:
    with opened(path, reading, "Arrow") as content:
        from pyarrow import ipc

        # Arrow's file format is its stream format between a mark and an index.
        if content.read(len(FILE_MAGIC)) != FILE_MAGIC:
            content.seek(0)
        options = ipc.IpcReadOptions(use_threads=False)
        batches = ipc.open_stream(_WithinBudget(content, path, reading), options=options)
        table = Table(path, batches.schema, reading)
        for batch in batches:
            yield from table.rows(batch.select(table.columns))
            reading.reached(min(content.tell(), path.stat().st_size))
            del batch  # Before the next is read.


class _WithinBudget:
    """The library reads each batch in one call, and only then tells its size."""

    def __init__(self, content: IO[bytes], path: Path, reading: Reading) -> None:
        self._content = content
        self._path = path
        self._reading = reading

    def read(self, size: int) -> bytes:
        if size > MIB:
            self._reading.budget.require(size, f"a batch of {self._path}")
        return self._content.read(size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._content, name)
