"""What a Parquet file's footer and page headers say, read in constant memory.

pyarrow takes the whole footer at once, at many times its size, and does not tell pages' sizes.
Both are Thrift in its compact encoding, and a struct is read as a dict by the fields' numbers.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, TypeVar

from tiercel.memory.needs import MIB

MAGIC = b"PAR1"
SLICE_BYTES = MIB // 4
"""Of the footer, for the row groups that pyarrow is shown at once."""
SMALL_CHUNK_BYTES = 1 << 14
BATCH_BYTES, REPEATED_BATCH_BYTES, MOST_BATCH_ROWS = MIB // 4, 8 * MIB, 256
USUAL_PAGE_BYTES, USUAL_ROW_VALUES = 3 * MIB // 2, 1 << 17

TRUE, FALSE, BYTE, I64, DOUBLE, BINARY, LIST, SET, STRUCT = 1, 2, 3, 6, 7, 8, 9, 10, 12
ROW_GROUPS, BYTE_ARRAY, DICTIONARY_ENCODINGS = 4, 6, (2, 8)

Parsed = TypeVar("Parsed")
Struct = dict[int, Any]


@dataclass
class Pages:
    """Bounds for reading some row groups."""

    page_bytes: int = 0
    """The largest pages of all the columns together."""
    batch_rows: int = MOST_BATCH_ROWS
    batch_bytes: int = 0
    row_text_bytes: int = 0
    row_values: int = 0

    def cover(self, other: "Pages") -> None:
        rows = min(self.batch_rows, other.batch_rows)
        vars(self).update({k: max(v, vars(other)[k]) for k, v in vars(self).items()})
        self.batch_rows = rows


@dataclass
class Slice:
    """Consecutive row groups, as a stretch of the footer."""

    start: int
    end: int
    groups: int
    pages: Pages


class Footer:
    def __init__(self, file: IO[bytes], wanted: Callable[[list[str]], list[str]]) -> None:
        """`wanted` picks the columns to be read. Raises ValueError if the file is damaged."""
        self._file = file
        self._size = file.seek(0, 2)
        self._wanted = wanted
        self.names: list[str] = []
        self.rows = self.values = 0
        """`values` counts each byte of text too."""
        self.slices: list[Slice] = []
        tail = self._bytes(max(self._size - 8, 0), 8)
        self._end = self._size - 8
        self._start = self._end - int.from_bytes(tail[:4], "little")
        if tail[4:] != MAGIC or self._start < 0:
            raise ValueError("it does not end as a Parquet file does")
        try:
            self._read_groups()
        except (LookupError, TypeError, RecursionError):
            raise ValueError("its table of contents is damaged") from None

    def with_only(self, some: Slice) -> bytes:
        """A file of just a footer, which lists these row groups and no others."""
        count = bytearray([0xF0 | STRUCT])
        count += bytes((some.groups >> shift) & 0x7F | 0x80 for shift in (0, 7, 14))
        count.append(some.groups >> 21)
        footer = self._bytes(self._start, self._list_start - self._start) + count
        footer += self._bytes(some.start, some.end - some.start)
        footer += self._bytes(self._list_end, self._end - self._list_end)
        return MAGIC + footer + len(footer).to_bytes(4, "little") + MAGIC

    def size_with_only(self, some: Slice) -> int:
        return self._end - self._start - (self._list_end - self._list_start) + some.end - some.start

    def _read_groups(self) -> None:
        self._list_start = self._parse(self._start, _find_groups, 1 << 12)[1]
        (count, _), at = self._parse(self._list_start, _list_header, 16)
        self.slices = [Slice(at, at, 0, Pages())]
        columns: set[bytes] | None = None
        size = 1 << 10
        for _ in range(count):
            group, end = self._parse(at, _struct, 2 * size)
            chunks = [column[3] for column in group[1]]
            if columns is None:
                self.names = list(dict.fromkeys(chunk[3][0].decode() for chunk in chunks))
                columns = {name.encode() for name in self._wanted(self.names)}
            if at - self.slices[-1].start >= SLICE_BYTES:
                self.slices.append(Slice(at, at, 0, Pages()))
            last = self.slices[-1]
            last.pages.cover(self._pages_of([c for c in chunks if c[3][0] in columns], group[3]))
            last.end, last.groups, size, at = end, last.groups + 1, end - at, end
            self.rows += group[3]
        self._list_end = at

    def _pages_of(self, chunks: list[Struct], rows: int) -> Pages:
        pages, row_bytes, repeated_bytes = Pages(), 1, 1
        for chunk in chunks:
            is_text, per_row = chunk[1] == BYTE_ARRAY, max(chunk[5] // max(rows, 1), 1)
            largest = densest = dictionary = entries = looked_up = most_values = 0
            for size, values, is_dictionary, is_looked_up in self._headers(chunk):
                if is_dictionary:
                    dictionary, entries = size, values
                    continue
                looked_up += values if is_looked_up else 0
                largest = max(largest, size)
                densest = max(densest, size * per_row // max(values, 1))
                # Pages end with a row, so a row far beyond the others shows in its page's size.
                usual = max(USUAL_ROW_VALUES, 4 * per_row) if size <= USUAL_PAGE_BYTES else values
                most_values = max(most_values, min(values, usual) if chunk[5] > rows else 1)
            pages.page_bytes += largest + 2 * dictionary
            row_bytes += densest + 8 * per_row + dictionary // max(rows, 1)
            if is_text:
                pages.row_text_bytes += max(largest, dictionary)
                # One long text may be looked up by every row.
                repeats = max(looked_up - entries, 0)
                repeated_bytes += dictionary if repeats else 0
                self.values += chunk[6] + repeats * dictionary // max(entries, 1)
            else:
                pages.row_values += most_values
                self.values += chunk[5]
        most_rows = min(BATCH_BYTES // row_bytes, REPEATED_BATCH_BYTES // repeated_bytes)
        pages.batch_rows = min(max(most_rows, 1), MOST_BATCH_ROWS)
        repeated = min(pages.batch_rows, rows) * repeated_bytes
        pages.batch_bytes = BATCH_BYTES + repeated + pages.row_text_bytes + 12 * pages.row_values
        return pages

    def _headers(self, chunk: Struct) -> Iterator[tuple[int, int, bool, bool]]:
        """Each page's bytes and values, and whether it is the dictionary or refers to that."""
        if chunk[6] <= SMALL_CHUNK_BYTES:
            yield chunk[6], 1, True, False
            yield 0, chunk[5], False, False
            return
        at, left = min(chunk.get(11) or chunk[9], chunk[9]), chunk[5]
        while left > 0:
            header, at = self._parse(at, _struct, 1 << 10)
            if header[3] < 0:
                raise IndexError
            at += header[3]
            if about := header.get(7):
                yield header[2], about[1], True, False
            elif about := header.get(5) or header.get(8):
                left -= about[1]
                encoding = about[2 if 5 in header else 4]
                yield header[2], about[1], False, encoding in DICTIONARY_ENCODINGS

    def _bytes(self, at: int, size: int) -> bytes:
        self._file.seek(at)
        return self._file.read(size)

    def _parse(
        self, at: int, parse: Callable[[bytes, int], tuple[Parsed, int]], guess: int
    ) -> tuple[Parsed, int]:
        """Nothing states its length, so more is read until it is whole."""
        while True:
            try:
                parsed, size = parse(self._bytes(at, guess), 0)
            except IndexError:
                if at + guess >= self._size or guess > 16 * MIB:
                    raise
                guess *= 4
            else:
                return parsed, at + size


def _number(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
    raise TypeError


def _list_header(data: bytes, at: int) -> tuple[tuple[int, int], int]:
    count, kind = divmod(data[at], 16)
    count, at = (count, at + 1) if count < 15 else _number(data, at + 1)
    return (count, kind), at


def _value(data: bytes, at: int, kind: int) -> tuple[Any, int]:
    if BYTE < kind <= I64:
        number, at = (data[at], at + 1) if data[at] < 0x80 else _number(data, at)
        return (number >> 1) ^ -(number & 1), at
    if kind == STRUCT:
        return _struct(data, at)
    if kind == BINARY:
        size, at = _number(data, at)
        return data[at : at + size], at + size
    if kind in (LIST, SET):
        (count, inner), at = _list_header(data, at)
        items = []
        for _ in range(count):
            item, at = _value(data, at, inner)
            items.append(item)
        return items, at
    if kind in (TRUE, FALSE, BYTE, DOUBLE):
        return data[at], at + (8 if kind == DOUBLE else 1)
    raise TypeError


def _struct(data: bytes, at: int, until: int | None = None) -> tuple[Struct, int]:
    """With `until`, it stops at the value of that field."""
    fields: Struct = {}
    number = 0
    while byte := data[at]:
        kind = byte & 15
        number, at = (number + (byte >> 4), at + 1) if byte > 15 else _value(data, at + 1, I64)
        if number == until:
            return fields, at
        fields[number], at = (kind == TRUE, at) if kind <= FALSE else _value(data, at, kind)
    return fields, at + 1


def _find_groups(data: bytes, at: int) -> tuple[Struct, int]:
    return _struct(data, at, until=ROW_GROUPS)
