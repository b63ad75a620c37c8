"""Excel workbooks. Each visible sheet that has a header is a table."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from tiercel.dataset.header import HOW_FAR_IT_IS_SOUGHT, MOST_TITLE_ROWS, Header
from tiercel.dataset.records import Broken
from tiercel.dataset.rows import Place, Reading, Row
from tiercel.dataset.splits import TRAIN, split_named
from tiercel.dataset.text_file import ByteFile, seekable
from tiercel.errors import UserError
from tiercel.memory import needs
from tiercel.memory.needs import MIB, Need

MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]{1,3})(\d+):[A-Z]+(\d+)["']""")
LONGEST_TAG = 100

Rows = Iterator[tuple[int, tuple[Any, ...]]]


def read_rows(path: Path, reading: Reading) -> Iterator[Row]:
    with ExitStack() as cleanup:
        content = seekable(ByteFile(path, cleanup), reading, cleanup)
        with _explaining_errors(path):
            book = cleanup.enter_context(closing(_load(content, path, reading)))
        tables, widest = [], list[str]()
        for sheet in book.worksheets:
            rows = _filled_rows(sheet, path)
            for number, cells in islice(rows, MOST_TITLE_ROWS + 1):
                names = [_text(cell) for cell in cells]
                try:
                    if reading.columns.layout_of(tuple(names)):
                        tables.append((sheet, Header(names, reading.columns), rows))
                        break
                except Broken as broken:
                    raise UserError(f"{_place(path, sheet, number)}: {broken}") from None
                widest = max(widest, list(filter(None, names)), key=len)
        if widest and not tables:
            mismatch = reading.columns.describe_mismatch(widest)
            raise UserError(f"{path}: the header's columns are {mismatch}{HOW_FAR_IT_IS_SOUGHT}")
        chosen = [table for table in tables if len(tables) == 1 or _is_for_training(table[0])]
        for sheet in book.worksheets:
            if all(sheet is not table[0] for table in chosen) and any(_filled_rows(sheet, path)):
                reading.columns.note_unread(f"the sheet {sheet.title}")
        for sheet, header, rows in chosen:
            for number, cells in _with_merged_cells(rows, sheet, path):
                if (row := _row(header, cells)) is not None:
                    yield _place(path, sheet, number), row


def list_parts(content: IO[bytes], path: Path) -> list[tuple[str, int]]:
    """The names and the unpacked sizes of a workbook's XML files."""
    with _explaining_errors(path):
        parts = zipfile.ZipFile(content).infolist()
    return [(part.filename, part.file_size) for part in parts if part.filename.endswith(".xml")]


def _load(content: IO[bytes], path: Path, reading: Reading) -> Any:
    book = needs.workbook(list_parts(content, path), path)
    reading.budget.admit(Need(book.bytes + needs.library("openpyxl", "").bytes, book.purpose))
    import openpyxl

    return openpyxl.load_workbook(content, read_only=True, data_only=True, keep_links=False)


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and the like, which it drops.
            yield
    except UserError:
        raise
    except Exception as error:  # The library passes on those of zip files, XML and its own checks.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"{path} cannot be read as a workbook: {cause}. Save it again as .xlsx, without a "
            "password."
        ) from None


def _filled_rows(sheet: Any, path: Path) -> Rows:
    sheet.reset_dimensions()  # Some writers state a size that leaves rows out.
    rows = enumerate(sheet.iter_rows(), 1)
    while True:
        with _explaining_errors(path):
            row = next((row for row in rows if any(c.value is not None for c in row[1])), None)
        if row is None:
            return
        yield row


def _with_merged_cells(rows: Rows, sheet: Any, path: Path) -> Rows:
    """A cell that is merged down over several rows, such as a system prompt, is in each."""
    from openpyxl.cell.read_only import EMPTY_CELL

    with _explaining_errors(path):
        merged = _merged_cells(sheet)
    above: dict[int, tuple[Any, int]] = {}
    for number, cells in rows:
        for column, last_row in merged.get(number, {}).items():
            if column < len(cells):
                above[column] = cells[column], last_row
        held = {column: cell for column, (cell, last_row) in above.items() if number <= last_row}
        filled = dict(enumerate(cells)) | held
        yield number, tuple(filled.get(column, EMPTY_CELL) for column in range(max(filled) + 1))


def _merged_cells(sheet: Any) -> dict[int, dict[int, int]]:
    """The last row, by first row and column. The library tells them only of a sheet held whole."""
    from openpyxl.utils import column_index_from_string

    merged: dict[int, dict[int, int]] = {}
    text = b""
    with sheet._get_source() as source:
        while block := source.read(MIB // 4):
            text = text[-LONGEST_TAG:] + block
            for letters, first, last in MERGED.findall(text):
                column = column_index_from_string(letters.decode()) - 1
                merged.setdefault(int(first), {})[column] = int(last)
    return merged


def _is_for_training(sheet: Any) -> bool:
    return sheet.sheet_state == "visible" and split_named(sheet.title) in (None, TRAIN)


def _row(header: Header, cells: tuple[Any, ...]) -> dict[str, str] | Broken | None:
    for name, cell in zip(header.names, cells, strict=False):
        if cell.data_type == "e" and name in header.wanted:
            return Broken(f"{name} is the error {cell.value}. Mend its formula.")
    return header.fields([_text(cell) for cell in cells])


def _text(cell: Any) -> str:
    """Near to what the sheet shows, but with all the digits that it may round away."""
    from openpyxl.utils.escape import unescape

    match value := cell.value:
        case None:
            return ""
        case str():
            return str(unescape(value)).replace("\r\n", "\n")
        case bool():
            return str(value).upper()
        case int() | float() if cell.number_format.endswith("%"):
            return f"{100 * value:.15g}%"
        case float():
            return f"{value:.15g}"
        case datetime.datetime() if value.time() == datetime.time():
            return str(value.date())
    return str(value)


def _place(path: Path, sheet: Any, number: int) -> Place:
    return Place(path, number, f"sheet {sheet.title}, row")
