"""Bounds on what reading some data will take, found in constant memory and with no library."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from tiercel import _engine
from tiercel.dataset import arrow_rows, json_rows, parquet_rows, sheet_rows
from tiercel.dataset.columns import Columns
from tiercel.dataset.cuts import LONGEST_PIECE_CHARS, PIECE_CHARS, has_likely_cut
from tiercel.dataset.extents import JsonEnds, LineEnds, RowEnds, Splitter, extend
from tiercel.dataset.parquet_layout import Pages
from tiercel.dataset.records import Broken
from tiercel.dataset.rows import MOST_RECORD_CHARS, SMALL_CHARS, Reading
from tiercel.dataset.sources import Source, format_of
from tiercel.dataset.text_file import ByteFile, RecordNeed, TextFile, seekable
from tiercel.dataset.tokens import need_of_names, token_folder
from tiercel.memory import needs
from tiercel.memory.budget import Budget
from tiercel.options.data import DataOptions

BLOCK_CHARS = 1 << 12
TEMPLATE_TOKENS = 512
"""What a template may add to a record, such as a system prompt."""
USUAL_ROW_TOKENS: int = _engine.defaults["usual_seq_len"]
MOST_KEYS = 1000
KEY = re.compile(r'"([^"\\]{1,100})"\s*:')
NO_TEXT = re.compile(r"\w{0,4}(?:[-\d\s,.\[\]]|true|false|null)*+\w{0,4}")
"""A stretch of a list, such as a mask. No tokenizer gets to see it."""
CELL = re.compile(r'[^,\t;|\n"]+')


@dataclass
class Survey:
    """Any byte of text may be a token."""

    reading_bytes: int = 0
    """The most that any one file needs."""
    libraries: set[str] = field(default_factory=set)
    names_bytes: int = 0
    """To write or read the list of files. A quarter of it stays."""
    tokens: int = 0
    examples: int = 0
    longest_whole: int = 0
    """The tokens of the longest record that has to fit in one row."""
    copy_bytes: int = 0
    """Of the largest file that is unpacked in order to be read."""
    has_pipe: bool = False


def survey_prompt(text: str) -> Survey:
    size = len(text.encode(errors="replace"))
    reading_bytes = needs.unbroken_text(size, "").bytes
    return Survey(reading_bytes, {"jinja2"}, longest_whole=size + TEMPLATE_TOKENS)


def survey_data(sources: Sequence[Source], options: DataOptions | None) -> Survey:
    surveyor = _Surveyor(options or DataOptions())
    for file in chain.from_iterable(source.files for source in sources):
        surveyor.add(file)
    survey = surveyor.survey
    survey.names_bytes = need_of_names(sources).bytes
    survey.examples += survey.tokens // USUAL_ROW_TOKENS
    return survey


class _Surveyor:
    def __init__(self, options: DataOptions) -> None:
        self.survey = Survey()
        self._columns = Columns(options.columns or {})
        drops_media = "media" in (options.drop or ())
        self._reading = Reading(
            self._columns, Budget(None), token_folder(), False, drops_media, lambda _: None
        )

    def add(self, path: Path) -> None:
        kind = format_of(path)
        if os.path.exists(path) and not os.path.isfile(path):
            self.survey.has_pipe = True
            self.survey.libraries.add("jinja2")
        elif kind == "prepared":
            header = _engine.TokenFile(path).header
            self._note(0, header.documents, header.tokens, header.longest_whole)
        elif kind in ("text", "json", "table"):
            with ExitStack() as cleanup:
                self._add_text(TextFile(path, self._reading, cleanup), kind)
        else:
            with ExitStack() as cleanup:
                self._add_binary(ByteFile(path, cleanup), kind, cleanup)

    def _note(self, reading_bytes: int, records: int, tokens: int, longest_whole: int) -> None:
        survey = self.survey
        survey.reading_bytes = max(survey.reading_bytes, reading_bytes)
        survey.examples += records
        survey.tokens += tokens
        survey.longest_whole = max(survey.longest_whole, longest_whole)

    def _kind_of(self, names: Iterable[str]) -> str:
        """Of all the records that can be made of these keys: text, ids, masked ids, or chats."""
        with suppress(Broken):
            layout = self._columns.layout_of(tuple(names))
            if layout and layout.kind == "text":
                return "text"
            if layout and layout.kind == "ids":
                others = self._columns.layout_of(layout.others)
                if others is None or others.kind == "text":
                    return "ids" if len(layout.keys) == 1 else "masked"
        self.survey.libraries.add("jinja2")
        return "chats"

    def _note_records(self, kind: str, need: int, records: int, size: int, longest: int) -> None:
        added = TEMPLATE_TOKENS if kind == "chats" else 2
        whole = 0 if kind in ("text", "ids") else longest + added
        self._note(need, records, size + records * added, whole)

    def _add_text(self, file: TextFile, kind: str | None) -> None:
        start = json_rows.read_start(file) if kind == "json" else file.read_block()
        starts = (start[at : at + BLOCK_CHARS] for at in range(0, len(start), BLOCK_CHARS))
        runs = _Runs()
        rest = iter(lambda: file.read_block(BLOCK_CHARS), "")
        blocks: Iterator[str] = map(runs.add, chain(starts, rest))
        if kind == "text":
            size = sum(map(_size_of, blocks))
            self._note_records("text", runs.need_bytes, 1, size, 0)
            return
        keys: dict[str, None] = {}
        if kind == "table":
            keys = dict.fromkeys(CELL.findall(start.partition("\n")[0]))
            records = _Records(RowEnds(), needs.table_row)
        else:
            blocks = _noting_keys(blocks, keys)
            records = _Records(_json_splitter(file.path, start), needs.record)
        for block in blocks:
            records.add(block)
        records.end()
        found = self._kind_of(keys if len(keys) < MOST_KEYS else ())
        need = records.lesson_bytes if found == "chats" else records.need_bytes
        need += runs.need_bytes
        self._note_records(found, need, records.count, records.total, records.longest)

    def _add_binary(self, file: ByteFile, kind: str | None, cleanup: ExitStack) -> None:
        path, content = file.path, seekable(file, self._reading, cleanup)
        if content is not file.raw:
            self.survey.copy_bytes = max(self.survey.copy_bytes, content.seek(0, os.SEEK_END))
        self.survey.libraries.add("openpyxl" if kind == "workbook" else "pyarrow")
        if kind == "workbook":
            parts = sheet_rows.list_parts(content, path)
            size = sum(size for _, size in parts)
            # Neither its columns nor its rows are known without the library.
            need = needs.workbook(parts, path).bytes
            self._note_records(self._kind_of(()), need, size // 32, size, size)
            return
        if kind == "parquet":
            footer, pages = parquet_rows.read_footer(content, path, self._reading), Pages()
            for some in footer.slices:
                pages.cover(some.pages)
            need = max(parquet_rows.need_of(footer, some, path) for some in footer.slices).bytes
            names, rows, size = footer.names, footer.rows, footer.values
            text_bytes, values = pages.row_text_bytes, pages.row_values
        else:
            names, rows, size, text_bytes, batch = arrow_rows.measure_batches(content, path)
            need, values = batch.bytes, 0
        found = self._kind_of(names)
        if kind == "arrow" and found in ("ids", "masked"):
            text_bytes, values = 0, min(text_bytes // 4, text_bytes // max(rows, 1) + (1 << 21))
        text_bytes = min(text_bytes, MOST_RECORD_CHARS)
        need += needs.column_record(text_bytes, min(values, MOST_RECORD_CHARS // 4), path).bytes
        need += needs.lesson(4 * text_bytes, path).bytes if found == "chats" else 0
        self._note_records(found, need, rows, size, text_bytes + values)


def _json_splitter(path: Path, start: str) -> Splitter:
    if not json_rows.has_values(path, start):
        return LineEnds()
    opening = start.lstrip(json_rows.BLANK)
    return JsonEnds(2 if json_rows.WRAPPER.match(opening) else int(opening.startswith("[")))


def _noting_keys(blocks: Iterable[str], keys: dict[str, None]) -> Iterator[str]:
    before = ""
    for block in blocks:
        if len(keys) < MOST_KEYS:
            keys |= dict.fromkeys(KEY.findall(before + block))
        before = block[-128:]
        yield block


def _size_of(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


class _Records:
    """Counts the records of a text, and measures those that span several blocks."""

    def __init__(self, splitter: Splitter, need: RecordNeed) -> None:
        self._splitter = splitter
        self._need = need
        self._size, self._extent = 0, needs.Extent()
        self.count = self.total = self.longest = self.need_bytes = self.lesson_bytes = 0

    def add(self, block: str) -> None:
        at = 0
        for end in self._splitter.ends(block):
            self._extend(block[at:end])
            self.end()
            at = end
        self._extend(block[at:])

    def end(self) -> None:
        if 0 < self._extent.chars <= MOST_RECORD_CHARS + SMALL_CHARS:
            need = self._need(self._extent, "")
            self.need_bytes = max(self.need_bytes, need.bytes)
            with_lesson = needs.record_and_lesson(self._extent, need)
            self.lesson_bytes = max(self.lesson_bytes, with_lesson.bytes)
        if self._extent.chars:
            self._extent = needs.Extent()
        self.count += 1
        self.total += self._size
        self.longest, self._size = max(self.longest, self._size), 0

    def _extend(self, text: str) -> None:
        self._size += _size_of(text)
        if self._size > BLOCK_CHARS:
            extend(self._extent, text)


class _Runs:
    """Finds the longest stretch of a file in which no tokenizer is likely to allow a cut."""

    def __init__(self) -> None:
        self._size = self._longest = 0

    def add(self, block: str) -> str:
        is_broken = has_likely_cut(block) or ("," in block and NO_TEXT.fullmatch(block))
        self._size = 0 if is_broken else self._size + _size_of(block)
        self._longest = max(self._longest, self._size)
        return block

    @property
    def need_bytes(self) -> int:
        if self._longest < PIECE_CHARS - 2 * BLOCK_CHARS:
            return 0
        # It is tokenized with the piece before it.
        size = min(self._longest, 4 * LONGEST_PIECE_CHARS) + PIECE_CHARS + 3 * BLOCK_CHARS
        return needs.unbroken_text(size, "").bytes
