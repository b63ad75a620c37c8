"""What Parquet and Arrow files share: the library, and rows from its batches."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from tiercel.dataset.columns import MEDIA, plain_key
from tiercel.dataset.records import Broken
from tiercel.dataset.rows import MOST_RECORD_CHARS, TOO_LONG, Place, Reading, Row, parse_json
from tiercel.dataset.text_file import ByteFile, seekable
from tiercel.errors import UserError
from tiercel.memory import needs
from tiercel.memory.needs import MIB

BATCH_BYTES = MIB // 4
MOST_BATCH_ROWS = 256


@contextmanager
def opened(path: Path, reading: Reading, format_name: str) -> Iterator[IO[bytes]]:
    """The unpacked file, in which one can seek. pyarrow may be imported from here on."""
    if (library := needs.library("pyarrow", f"reading {format_name}")).bytes:
        reading.budget.admit(library)
    # Arrow's own allocator would keep what it has freed all through the training.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    import pyarrow

    with ExitStack() as cleanup:
        file = ByteFile(path, cleanup)
        with explaining_damage(path, format_name, pyarrow.ArrowException):
            yield seekable(file, reading, cleanup)


@contextmanager
def explaining_damage(path: Path, format_name: str, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (kind, OSError, UnicodeError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"{path} cannot be read as {format_name}: {cause}. Download or export it again."
        ) from None


def wanted_columns(names: list[str], path: Path, reading: Reading) -> list[str]:
    try:
        return reading.columns.wanted(names, not reading.drops_media)
    except Broken as broken:
        raise UserError(f"{path}: {broken}") from None


class Table:
    """Turns batches into rows, and counts them."""

    def __init__(self, path: Path, schema: Any, reading: Reading) -> None:
        self._path = path
        self._reading = reading
        self.rows_read = 0
        self.columns = wanted_columns(schema.names, path, reading)
        if not self.columns:
            mismatch = reading.columns.describe_mismatch(schema.names)
            raise UserError(f"{path}: the columns are {mismatch}")
        for name in schema.names:
            if name not in self.columns:
                reading.columns.note_unread(name)
        self._with_json = {f.name: f.type for f in schema if _holds_json(f.type)}

    def rows(self, batch: Any) -> Iterator[Row]:
        count = min(max(BATCH_BYTES * len(batch) // (batch.nbytes + 1), 1), MOST_BATCH_ROWS)
        for start in range(0, len(batch), count):
            some = batch.slice(start, count)
            is_large = some.nbytes > 4 * BATCH_BYTES
            for part in (some.slice(i, 1) for i in range(len(some))) if is_large else [some]:
                yield from self._small_rows(part)

    def _small_rows(self, part: Any) -> Iterator[Row]:
        place = Place(self._path, self.rows_read + 1, "row")
        if part.nbytes > MOST_RECORD_CHARS:
            self.rows_read += 1
            yield place, Broken(TOO_LONG)
            return
        if part.nbytes > 4 * BATCH_BYTES:
            numbers = [column for column in part.columns if _is_list_of_numbers(column.type)]
            text_bytes = part.nbytes - sum(column.nbytes for column in numbers)
            values = sum(len(column.flatten()) for column in numbers)
            self._reading.budget.admit(needs.column_record(text_bytes, values, place))
        for row in part.to_pylist():
            self.rows_read += 1
            place = Place(self._path, self.rows_read, "row")
            try:
                yield place, {name: self._value(name, value) for name, value in row.items()}
            except Broken as broken:
                yield place, broken

    def _value(self, name: str, value: Any) -> Any:
        return _plain(value, name, self._with_json.get(name))


def _is_list_of_numbers(kind: Any) -> bool:
    from pyarrow import types

    is_list = types.is_list(kind) or types.is_large_list(kind)
    return bool(is_list and types.is_primitive(kind.value_type))


def _holds_json(kind: Any) -> bool:
    """`datasets` stores objects whose keys differ, such as tools, as JSON."""
    return _is_json(kind) or any(_holds_json(kind.field(n).type) for n in range(kind.num_fields))


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _plain(value: Any, name: str, kind: Any) -> Any:
    """Arrow gives every object of a column the keys of all, and templates would print them.

    `kind` is the value's Arrow type, if there is JSON in it.
    """
    if isinstance(value, dict):
        return {
            key: _plain(item, key, kind and kind.field(key).type)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        is_flat = not value or isinstance(value[0], int)
        inner = kind and kind.field(0).type
        return value if is_flat else [_plain(item, name, inner) for item in value]
    if isinstance(value, str) and _is_json(kind):
        with suppress(json.JSONDecodeError):
            return parse_json(value)
    if isinstance(value, bytes):  # Some writers do not mark their strings as text.
        is_medium = name == "bytes" or MEDIA.fullmatch(plain_key(name))
        return bool(value) if is_medium else value.decode()
    return value if value is None or isinstance(value, str | int | float) else str(value)
