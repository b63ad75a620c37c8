"""What a Parquet file's footer and page headers say, read in constant memory.

pyarrow takes the whole footer at once, at many times its size, and does not tell pages' sizes.
Fields are numbered as in the format's parquet.thrift.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, NamedTuple, Self, TypeVar

from tiercel.dataset import thrift
from tiercel.dataset.arrow_tables import BATCH_BYTES, MOST_BATCH_ROWS
from tiercel.memory.needs import MIB

MAGIC = b"PAR1"
SLICE_BYTES = MIB // 4
"""Of the footer, for the row groups that pyarrow is shown at once."""
SMALL_CHUNK_BYTES = 1 << 14
"""The headers of its pages are not worth reading."""
REPEATED_BATCH_BYTES = 8 * MIB
"""For the rows of a batch that may all look up the same text."""
USUAL_PAGE_BYTES, USUAL_ROW_VALUES = 3 * MIB // 2, 1 << 17

FILE_GROUPS = 4
GROUP_COLUMNS, GROUP_ROWS = 1, 3
PAGE_BYTES, PAGE_STORED_BYTES, DATA_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 = 2, 3, 5, 7, 8
PAGE_VALUES, ENCODING, ENCODING_V2 = 1, 2, 4
BYTE_ARRAY, DICTIONARY_ENCODINGS = 6, (2, 8)

Parsed = TypeVar("Parsed")


class Chunk(NamedTuple):
    """One column of one row group."""

    name: str
    """Of the table's column, in which this one may be nested."""
    is_text: bool
    values: int
    bytes: int
    start: int

    @classmethod
    def of(cls, column: thrift.Struct) -> Self:
        about = column[3]
        kind, path, values, unpacked_bytes, data_at = (about[n] for n in (1, 3, 5, 6, 9))
        start = min(about.get(11) or data_at, data_at)  # The dictionary comes first.
        return cls(path[0].decode(), kind == BYTE_ARRAY, values, unpacked_bytes, start)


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
        except (LookupError, TypeError, AttributeError, RecursionError):
            raise ValueError("its table of contents is damaged") from None

    def with_only(self, some: Slice) -> bytes:
        """A file of just a footer, which lists these row groups and no others."""
        footer = self._bytes(self._start, self._list_start - self._start)
        footer += thrift.list_header(some.groups, thrift.STRUCT)
        footer += self._bytes(some.start, some.end - some.start)
        footer += self._bytes(self._list_end, self._end - self._list_end)
        return MAGIC + footer + len(footer).to_bytes(4, "little") + MAGIC

    def size_with_only(self, some: Slice) -> int:
        return self._end - self._start - (self._list_end - self._list_start) + some.end - some.start

    def _read_groups(self) -> None:
        find_groups = partial(thrift.read_struct, until=FILE_GROUPS)
        self._list_start = self._parse(self._start, find_groups, 1 << 12)[1]
        (count, _), at = self._parse(self._list_start, thrift.read_list_header, 16)
        self.slices = [Slice(at, at, 0, Pages())]
        columns: set[str] | None = None
        size = 1 << 10
        for _ in range(count):
            group, end = self._parse(at, thrift.read_struct, 2 * size)
            chunks, rows = list(map(Chunk.of, group[GROUP_COLUMNS])), group[GROUP_ROWS]
            if columns is None:
                self.names = list(dict.fromkeys(chunk.name for chunk in chunks))
                columns = set(self._wanted(self.names))
            if at - self.slices[-1].start >= SLICE_BYTES:
                self.slices.append(Slice(at, at, 0, Pages()))
            last = self.slices[-1]
            last.pages.cover(self._pages_of([c for c in chunks if c.name in columns], rows))
            last.end, last.groups, size, at = end, last.groups + 1, end - at, end
            self.rows += rows
        self._list_end = at

    def _pages_of(self, chunks: list[Chunk], rows: int) -> Pages:
        pages, row_bytes, repeated_bytes = Pages(), 1, 1
        for chunk in chunks:
            per_row = max(chunk.values // max(rows, 1), 1)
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
                most_values = max(most_values, min(values, usual) if chunk.values > rows else 1)
            pages.page_bytes += largest + 2 * dictionary
            row_bytes += densest + 8 * per_row + dictionary // max(rows, 1)
            if chunk.is_text:
                pages.row_text_bytes += max(largest, dictionary)
                # One long text may be looked up by every row.
                repeats = max(looked_up - entries, 0)
                repeated_bytes += dictionary if repeats else 0
                self.values += chunk.bytes + repeats * dictionary // max(entries, 1)
            else:
                pages.row_values += most_values
                self.values += chunk.values
        most_rows = min(BATCH_BYTES // row_bytes, REPEATED_BATCH_BYTES // repeated_bytes)
        pages.batch_rows = min(max(most_rows, 1), MOST_BATCH_ROWS)
        repeated = min(pages.batch_rows, rows) * repeated_bytes
        pages.batch_bytes = BATCH_BYTES + repeated + pages.row_text_bytes + 12 * pages.row_values
        return pages

    def _headers(self, chunk: Chunk) -> Iterator[tuple[int, int, bool, bool]]:
        """Each page's bytes and values, and whether it is the dictionary or refers to that."""
        if chunk.bytes <= SMALL_CHUNK_BYTES:
            yield chunk.bytes, 1, True, False
            yield 0, chunk.values, False, False
            return
        at, left = chunk.start, chunk.values
        while left > 0:
            header, at = self._parse(at, thrift.read_struct, 1 << 10)
            if header[PAGE_STORED_BYTES] < 0:
                raise IndexError
            at += header[PAGE_STORED_BYTES]
            if about := header.get(DICTIONARY_PAGE):
                yield header[PAGE_BYTES], about[PAGE_VALUES], True, False
            elif about := header.get(DATA_PAGE) or header.get(DATA_PAGE_V2):
                left -= about[PAGE_VALUES]
                encoding = about[ENCODING if DATA_PAGE in header else ENCODING_V2]
                yield (
                    header[PAGE_BYTES],
                    about[PAGE_VALUES],
                    False,
                    encoding in DICTIONARY_ENCODINGS,
                )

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
