"""CSV and TSV. The header is the first row that names the fields of a record."""

import csv
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Self

from tiercel.dataset.extents import extend
from tiercel.dataset.header import BLANK, HOW_FAR_IT_IS_SOUGHT, MOST_TITLE_ROWS, Header
from tiercel.dataset.records import Broken
from tiercel.dataset.rows import MOST_RECORD_CHARS, SMALL_CHARS, TOO_LONG, Place, Reading, Row
from tiercel.dataset.text_file import TextFile
from tiercel.errors import UserError
from tiercel.memory import needs
from tiercel.memory.budget import Budget

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\x1f"
CODE_FENCE = ["```"]
MOST_ROW_LINES = 1 << 20
TOO_MANY_LINES = f"the row has over {MOST_ROW_LINES:,} lines. Split it."
QUOTING = 'Put a cell that has a separator, a quote or a line end in quotes, and write " as "".'


def read_rows(path: Path, reading: Reading) -> Iterator[Row]:
    with ExitStack() as cleanup:
        cleanup.callback(csv.field_size_limit, csv.field_size_limit(MOST_RECORD_CHARS + 1))
        file = TextFile(path, reading, cleanup)
        if (found := _find_header(file, reading)) is None:
            return
        header, separator, spaced = found
        lines = _Lines(file, reading.budget)
        # Each row gets its own reader, since one keeps a buffer as large as its largest cell.
        reader = partial(csv.reader, delimiter=separator, skipinitialspace=spaced, strict=True)
        while True:
            place = lines.start_row()
            try:
                if (cells := _next_cells(reader(lines), lines, separator)) is None:
                    return
                file.check("".join(lines.taken))
                lines.taken.clear()
                is_filled = any(cell.strip(BLANK) for cell in cells) and cells != CODE_FENCE
                if is_filled and (fields := _fields(header, cells)):
                    yield place, fields
                cells = fields = None  # Before the next is read.
            except Broken as broken:
                lines.give_back_all_but_first()
                yield place, broken


class _Lines:
    """Feeds the csv module, and remembers the lines of the row that it is reading."""

    def __init__(self, file: TextFile, budget: Budget) -> None:
        self._file = file
        self._budget = budget
        self._again: deque[str] = deque()
        self._chars = 0
        self._extent, self._measured_lines = needs.Extent(), 0
        self._place = Place(file.path)
        self.taken: list[str] = []
        self.is_malformed = False

    def start_row(self) -> Place:
        self.taken, self._chars, self.is_malformed = [], 0, False
        if self._measured_lines:
            self._extent, self._measured_lines = needs.Extent(), 0
        self._place = Place(self._file.path, self._file.line + 1 - len(self._again))
        return self._place

    def give_back_all_but_first(self) -> None:
        """A stray quote swallows the rows after it, which may be sound."""
        if self.is_malformed:
            self._again.extendleft(reversed(self.taken[1:]))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        line = self._again.popleft() if self._again else self._file.read_line(need=needs.table_row)
        if not line:
            self._file.line -= 1
            raise StopIteration
        self.taken.append(line)
        self._chars += len(line)
        if self._chars > MOST_RECORD_CHARS or len(self.taken) > MOST_ROW_LINES:
            self.is_malformed = True
            fault = TOO_LONG if self._chars > MOST_RECORD_CHARS else TOO_MANY_LINES
            raise Broken(f"{fault} Or is a quote not closed?")
        if len(self.taken) > 1 and self._chars > self._extent.chars + SMALL_CHARS:
            for each in self.taken[self._measured_lines :]:
                extend(self._extent, each)
            self._measured_lines = len(self.taken)
            self._budget.admit(needs.table_row(self._extent, self._place).less(2 * self._chars))
        return line.removeprefix("\ufeff") if len(self.taken) == 1 else line


def _next_cells(reader: Iterator[list[str]], lines: _Lines, separator: str) -> list[str] | None:
    try:
        return next(reader, None)
    except csv.Error as error:
        # Many writers of TSV do not quote at all, so a cell may begin with a quotation.
        line, *more = lines.taken
        if separator in ("\t", NO_SEPARATOR) and not more and line.count('"') % 2 == 0:
            return line.removesuffix("\n").split(separator)
        lines.is_malformed = True
        raise Broken(f"a quote is out of place or not closed ({error}). {QUOTING}") from None


def _fields(header: Header, cells: list[str]) -> dict[str, str] | None:
    if len(cells) < header.width or "".join(cells[len(header.names) :]).strip():
        raise Broken(f"the header has {header.width} cells, and this row {len(cells)}. {QUOTING}")
    return header.fields(cells)


def _find_header(file: TextFile, reading: Reading) -> tuple[Header, str, bool] | None:
    """The column names, their separator, and whether a space follows it. None if all is blank."""
    widest: tuple[int, list[str]] = (0, [])
    titles = 0
    try:
        while titles <= MOST_TITLE_ROWS and (line := file.read_line()):
            file.check(line)
            if not (line := line.strip("\n\ufeff")).strip(SEPARATORS + ' "'):
                continue
            titles += 1
            for separator in [mark for mark in SEPARATORS if mark in line] or [NO_SEPARATOR]:
                spaced = line.count(separator) == line.count(separator + " ") > 0
                names = []
                with suppress(csv.Error):
                    names = next(csv.reader([line], delimiter=separator, skipinitialspace=spaced))
                if reading.columns.layout_of(tuple(names)):
                    return Header(names, reading.columns), separator, spaced
                if titles <= 3 and len(names) > len(widest[1]):
                    widest = (file.line, names)
    except Broken as broken:
        raise UserError(f"{Place(file.path, file.line)}: {broken}") from None
    if not titles:
        return None
    mismatch = reading.columns.describe_mismatch(widest[1])
    mismatch += HOW_FAR_IT_IS_SOUGHT if titles > MOST_TITLE_ROWS else ""
    raise UserError(f"{Place(file.path, widest[0])}: the header's columns are {mismatch}")
