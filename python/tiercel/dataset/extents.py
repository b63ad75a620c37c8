"""Finds where records end and how large they are, a block of text at a time."""

import re
from collections.abc import Iterator
from typing import Protocol

from tiercel.memory.needs import Extent

# Also within strings, since a cell may hold JSON. Prose has few of either.
VALUE = re.compile(r"""[,:]\s*[-\d"'\\\[{]""")
CONTAINER = re.compile(r"""\{\s*["'\\}]|\[\s*[-\d"'\\\[\]{]""")
WIDEST = re.compile("[\U00010000-\U0010ffff]")
ESCAPED_PAIR = re.compile(r"\\u[dD][89abAB]")
JSON_MARK = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*("|\\?\Z)|[\[\]{}]', re.DOTALL)
TABLE_MARK = re.compile(r'(?<![^,\t;|\n]) ?"[^"]*(?:""[^"]*)*("|\Z)|\n')


def width_of(text: str) -> int:
    if text.isascii():
        return 1
    return 4 if WIDEST.search(text) else 2


def extend(extent: Extent, text: str) -> Extent:
    escaped = text.replace("\\\\", "")  # An escaped backslash starts no escape.
    escapes = escaped.count("\\u")
    extent.chars += len(text)
    extent.width = max(extent.width, width_of(text))
    extent.value_chars += len(text) - 5 * escapes
    escaped_width = 1 if not escapes else 4 if ESCAPED_PAIR.search(escaped) else 2
    extent.value_width = max(extent.value_width, extent.width, escaped_width)
    extent.values += len(VALUE.findall(text)) + text.count("\n")
    extent.containers += len(CONTAINER.findall(text))
    return extent


class Splitter(Protocol):
    def ends(self, block: str) -> Iterator[int]:
        """The places in the next block of a file at which a record has ended."""


class LineEnds:
    def ends(self, block: str) -> Iterator[int]:
        at = 0
        while at := block.find("\n", at) + 1:
            yield at


class JsonEnds:
    """Of the values that are `depth` brackets deep, or less. It checks no syntax."""

    def __init__(self, depth: int) -> None:
        self._depth = -depth
        self._open = ""

    def ends(self, block: str) -> Iterator[int]:
        text, self._open = self._open + block, ""
        shift = len(text) - len(block)
        for mark in JSON_MARK.finditer(text):
            if mark[1] in ("", "\\"):
                self._open = '"' + mark[1]
                return
            if mark[1] is None:
                self._depth += 1 if mark[0] in "[{" else -1
            if self._depth <= 0:
                yield mark.end() - shift


class RowEnds:
    """Of CSV and TSV, whose cells may have line ends within quotes."""

    def __init__(self) -> None:
        self._before = ""

    def ends(self, block: str) -> Iterator[int]:
        text = self._before + block
        shift, self._before = len(self._before), "," if block[-1] in ",\t;|\n" else "x"
        for mark in TABLE_MARK.finditer(text):
            if mark[1] is None:
                yield mark.end() - shift
            elif mark.end() == len(text):  # Even a closing quote may be the first of two.
                self._before = '"' + mark[1]
