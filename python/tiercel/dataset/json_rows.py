"""JSON Lines, arrays of objects, and objects that each spread over several lines."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tiercel.dataset.extents import JsonEnds
from tiercel.dataset.frames import WRAPPERS, rows_in
from tiercel.dataset.records import Broken
from tiercel.dataset.rows import (
    SMALL_CHARS,
    TOO_DEEP,
    Place,
    Reading,
    Row,
    check_nesting,
    parse_json,
)
from tiercel.dataset.sources import extension_of
from tiercel.dataset.text_file import TextFile
from tiercel.errors import UserError

EXAMPLE = '{"text": "..."}'
BLANK = " \t\n\ufeff\x1a"  # Files joined by `cat` keep their marks, and old DOS tools add an end.
SPACE = re.compile(f"[{BLANK}]*")
WRAPPER = re.compile(rf'\{{\s*"({"|".join(WRAPPERS)})"\s*:\s*(?=\[\s*\{{)', re.I)
ASIDE = re.compile(r"```\w*|//.*")
"""A line around the records: the fence of text copied from a chat, or a comment."""
LONGEST_WORD = len(r"\ud83d\ude00")


def read_rows(path: Path, reading: Reading) -> Iterator[Row]:
    with ExitStack() as cleanup:
        file = TextFile(path, reading, cleanup)
        start = read_start(file)
        rows = (
            _Values(file, start, reading).rows() if has_values(path, start) else _lines(file, start)
        )
        yield from _with_tables_spread(rows, reading) if extension_of(path) == ".json" else rows


def read_start(file: TextFile) -> str:
    """The first line of the data, or a block of it."""
    while (start := file.read_block(to_line_end=True)) and _is_no_data(start):
        file.line += start.endswith("\n")
    return start


def has_values(path: Path, start: str) -> bool:
    """If not, each line is a record."""
    opening = start.strip(BLANK)
    is_json = extension_of(path) == ".json"
    is_document = is_json and bool(not opening.endswith("}") or WRAPPER.match(opening))
    return opening.startswith("[") or opening == "{" or is_document


def _is_no_data(line: str) -> bool:
    return not (line := line.strip(BLANK)) or bool(ASIDE.fullmatch(line))


def _with_tables_spread(rows: Iterator[Row], reading: Reading) -> Iterator[Row]:
    for place, row in rows:
        table = None
        if isinstance(row, dict) and not place.record:
            with suppress(Broken):  # The record's own reading says what is wrong with its keys.
                table = rows_in(row, reading.columns)
        if table is None:
            yield place, row
        for number, inner in enumerate(table or (), 1):
            yield place._replace(record=number), inner
        del row, table  # Before the next is read.


def _lines(file: TextFile, start: str) -> Iterator[Row]:
    while True:
        place = Place(file.path, file.line + 1)
        try:
            if not (line := file.read_line(start)):
                return
            file.check(line)
            line = line.rstrip(BLANK).removeprefix("\ufeff")
            if line.startswith("{") or not _is_no_data(line):
                yield place, _object(parse_json(line))
        except json.JSONDecodeError as error:
            fault = f"this is not a JSON record: {_fault(error)} at column {error.colno}"
            yield place, Broken(f"{fault}. Write one object on each line, such as {EXAMPLE}.")
        except Broken as broken:
            yield place, broken
        start = line = ""


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Broken(f"this is not a JSON object. Write each record as one, such as {EXAMPLE}.")
    return value


def _fault(error: json.JSONDecodeError) -> str:
    if error.doc.startswith(("}", "]"), error.pos) and error.doc[: error.pos].rstrip()[-1:] == ",":
        return "a comma too many after the last item"
    return error.msg.removesuffix(" at").removesuffix(" starting")


class _Values:
    """Holds one record at a time. After bad syntax there is no telling where the next begins."""

    def __init__(self, file: TextFile, start: str, reading: Reading) -> None:
        self._file = file
        self._reading = reading
        self._text = start + file.read_block()
        self._at = 0
        self._line = file.line + 1
        self._decoder = json.JSONDecoder()

    def rows(self) -> Iterator[Row]:
        self._peek()
        if wrapper := WRAPPER.match(self._text, self._at):
            self._move_to(wrapper.end())
            yield from self._array()
            self._pass_other_keys()
        while mark := self._peek():
            if aside := ASIDE.match(self._text, self._at):
                self._move_to(aside.end())
            else:
                yield from self._array() if mark == "[" else [self._row(0)]

    def _pass_other_keys(self) -> None:
        """Those that follow the records in the object around them."""
        keys = []
        while self._peek() == ",":
            self._expect(",")
            if self._peek() == '"':
                keys.append(self._next_value())
                self._expect(":")
                self._next_value()
        self._expect("}")
        with suppress(Broken):
            if self._reading.columns.layout_of(tuple(keys)):
                raise UserError(
                    f"{self._here()}: the object around the records has a record's keys itself. "
                    "If it is one, put it in an array."
                )
        for key in keys:
            self._reading.columns.note_unread(key)

    def _next_value(self) -> Any:
        self._peek()
        value, end = self._decode(self._here())
        while end == len(self._text) and self._read_more(self._here()):  # A number may go on.
            value, end = self._decode(self._here())
        self._move_to(end)
        return value

    def _array(self) -> Iterator[Row]:
        self._expect("[")
        number = 0
        while self._peek() != "]":
            number += 1
            yield self._row(number)
            if self._peek() != "]":
                self._expect(",")
        self._expect("]")

    def _row(self, number: int) -> Row:
        place = Place(self._file.path, self._line, record=number)
        value, end = self._decode(place)
        text = self._text[self._at : end]
        self._move_to(end)
        if len(text) > SMALL_CHARS:
            self._text, self._at = self._text[end:], 0
        try:
            self._file.check(text)
            check_nesting(value, text)
            return place, _object(value)
        except Broken as broken:
            return place, broken

    def _decode(self, place: Place) -> tuple[Any, int]:
        while True:
            try:
                return self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                near_end = error.pos >= len(self._text) - LONGEST_WORD
                line = self._line + self._text.count("\n", self._at, error.pos)
                is_cut = near_end or error.msg.startswith("Unterminated")
                if not (is_cut and self._read_more(place)):
                    raise self._malformed(place._replace(line=line), _fault(error)) from None
            except RecursionError:
                raise UserError(f"{place}: {TOO_DEEP}") from None
            except ValueError:
                raise self._malformed(place, "a number has thousands of digits") from None

    def _read_more(self, place: Place) -> bool:
        self._text, self._at = self._text[self._at :], 0
        held = len(self._text)
        if held <= SMALL_CHARS:
            self._text += self._file.read_block()
            return len(self._text) > held
        try:
            self._text = self._file.gather(self._rest_of_value(), place)
        except Broken as broken:
            raise UserError(f"{place}: {broken}") from None
        return len(self._text) > held

    def _rest_of_value(self) -> Iterator[str]:
        """The text that is held, and the blocks up to that in which its first value ends."""
        splitter, has_ended = JsonEnds(0), False
        for at in range(0, len(self._text), SMALL_CHARS):
            block = self._text[at : at + SMALL_CHARS]
            has_ended = has_ended or any(splitter.ends(block))
            yield block
        while block := self._file.read_block():
            yield block
            if has_ended or any(splitter.ends(block)):
                return

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while space := SPACE.match(self._text, self._at):
            self._move_to(space.end())
            if self._at < len(self._text) or not self._read_more(self._here()):
                break
        return self._text[self._at : self._at + 1]

    def _expect(self, mark: str) -> None:
        if (found := self._peek()) != mark:
            fault = f"expected {mark!r} and found {repr(found) if found else 'the end'}"
            raise self._malformed(self._here(), fault)
        self._at += 1

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _here(self) -> Place:
        return Place(self._file.path, self._line)

    def _malformed(self, place: Place, fault: str) -> UserError:
        return UserError(
            f"{place}: this is not JSON: {fault}. Mend it there. Bad syntax can be skipped only in "
            "a .jsonl file with one object on each line."
        )
