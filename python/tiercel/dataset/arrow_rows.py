"""Arrow files, such as those of a dataset's `save_to_disk`, a batch at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from tiercel.dataset.arrow_layout import read_messages, seek_stream
from tiercel.dataset.arrow_tables import Table, opened
from tiercel.dataset.rows import Reading, Row
from tiercel.memory import needs
from tiercel.memory.needs import Need


class Batches(NamedTuple):
    names: list[str]
    rows: int
    total_bytes: int
    largest_bytes: int
    need: Need


def read_rows(path: Path, reading: Reading) -> Iterator[Row]:
    with opened(path, reading, "Arrow") as content:
        from pyarrow import ipc

        reading.budget.admit(measure_batches(content, path).need)
        seek_stream(content)
        batches = ipc.open_stream(content, options=ipc.IpcReadOptions(use_threads=False))
        table = Table(path, batches.schema, reading)
        for batch in batches:
            yield from table.rows(batch.select(table.columns))
            reading.reached(min(content.tell(), path.stat().st_size))
            del batch  # Before the next is read.


def measure_batches(content: IO[bytes], path: Path) -> Batches:
    names: list[str] = []
    rows = total = largest = dictionaries = 0
    need = needs.arrow_batch(0, 0, path)
    for message in read_messages(content):
        size = message.unpacked_bytes or message.stored_bytes
        names = names or message.names
        rows, total, largest = rows + message.rows, total + size, max(largest, size)
        stored = dictionaries + message.stored_bytes
        need = max(need, needs.arrow_batch(stored, message.unpacked_bytes, path))
        dictionaries += size if message.is_dictionary else 0
    return Batches(names, rows, total, largest, need)
