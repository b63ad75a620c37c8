"""What each stage adds to a command's memory. The engine tells its own, in least_memory.h.

The stages and the forecast of a refusal both take their figures from here, so they agree.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

MIB = 2**20

LIBRARIES = {
    "tokenizers": 6 * MIB,
    "jinja2": 6 * MIB,
    "pyarrow": 56 * MIB,
    "openpyxl": 32 * MIB,
}
"""Once imported, each stays for the rest of the command."""
S3_LIBRARY_BYTES = 45 * MIB
"""botocore with an assumed role, in each rank that opens an s3:// path."""
RANK_BYTES = 48 * MIB
"""Python, Tiercel and MPI in a rank that --ranks starts."""
LAUNCHER_BYTES = 24 * MIB
LEFT_BY_TOKENIZING_BYTES = 6 * MIB
"""The readers' code, and heap that cannot be given back."""
VARIATION_BYTES = 3 * MIB
"""Resident memory differs a little from run to run, and the budget that is named has to work."""

FAST_DOWNLOAD_BYTES = 8 << 30
"""An allowance for the buffers of Xet, the hub's fast downloader."""
PIECE_BYTES = 12 * MIB
"""One piece of text while it is tokenized, or a record too short to be measured."""
TOKEN_FILE_GROWTH_BYTES = 4 * MIB
"""Between two looks at one that is in RAM."""
THREAD_BYTES = 16 * MIB
BATCH_BYTES_PER_TEXT_BYTE = 200
"""With two batches of results held, and a token for each byte."""
BYTES_PER_VALUE = 64
BYTES_PER_CONTAINER = 200


class Need(NamedTuple):
    bytes: int
    purpose: str

    def less(self, held_bytes: int) -> "Need":
        return self._replace(bytes=max(self.bytes - held_bytes, 0))


@dataclass
class Extent:
    """The size of a record's text, as far as memory goes."""

    chars: int = 0
    width: int = 1
    """Python gives every character of a string the bytes that its widest needs."""
    value_chars: int = 0
    """With `value_width`, the same once the escapes of JSON are read."""
    value_width: int = 1
    values: int = 0
    containers: int = 0


def library(name: str, purpose: str) -> Need:
    return Need(0 if name in sys.modules else LIBRARIES[name], purpose)


def downloading() -> Need:
    """The client holds a few blocks of 10 MiB."""
    return Need(40 * MIB, "downloading the model")


def file_names(count: int, name_bytes: int) -> Need:
    """A token file lists its sources, as JSON."""
    return Need(64 * count + 4 * name_bytes, "the names of the data's files")


def tokenizer(file: Path) -> Need:
    """GPT-2's and SmolLM2's take 180 to 260 bytes for each string of the vocabulary and merges."""
    with file.open("rb") as stream:
        strings = sum(block.count(b'"') for block in iter(lambda: stream.read(MIB // 4), b"")) // 2
    loading = 2 * file.stat().st_size + 280 * strings
    return Need(library("tokenizers", "").bytes + loading + MIB, "loading the tokenizer")


def tokenizing() -> Need:
    """One thread's piece of text, and the tokenizer's cache of words."""
    return Need(PIECE_BYTES + 12 * MIB, "tokenizing the data")


def template() -> Need:
    """With what a template may take before it is stopped."""
    return Need(library("jinja2", "").bytes + 16 * MIB, "the chat template")


def unbroken_text(text_bytes: int, place: object) -> Need:
    """What cannot be cut is tokenized in one go."""
    return Need(600 * text_bytes, f"an unbroken run of text in {place}")


def record(extent: Extent, place: object) -> Need:
    """Its text, its values, and a copy of the text or of a string that is being widened."""
    text_bytes, value_bytes = extent.chars * extent.width, extent.value_chars * extent.value_width
    copies = text_bytes + value_bytes + max(text_bytes, value_bytes // 2)
    return Need(copies + _objects(extent), f"the record in {place}")


def table_row(extent: Extent, place: object) -> Need:
    """The csv module also holds a cell at four bytes a character."""
    needed = record(extent, place).bytes + 4 * extent.chars
    return Need(needed, f"the row in {place}, whose quote may not be closed")


def column_record(text_bytes: int, values: int, place: object) -> Need:
    """A row of Parquet or Arrow. Only decoding its UTF-8 tells how wide the strings are."""
    return Need(6 * text_bytes + BYTES_PER_VALUE * values, f"the record in {place}")


def lesson(string_bytes: int, place: object) -> Need:
    """A chat or a pair is rendered several times over, to find its answers."""
    return Need(5 * string_bytes, f"the record in {place}")


def record_and_lesson(extent: Extent, reading: Need) -> Need:
    """The copies that `reading` the record took are gone by the time it is rendered."""
    value_bytes = extent.value_chars * extent.value_width
    held = extent.chars * extent.width + value_bytes + _objects(extent)
    return reading._replace(bytes=max(reading.bytes, held + lesson(value_bytes, "").bytes))


def _objects(extent: Extent) -> int:
    return BYTES_PER_VALUE * extent.values + BYTES_PER_CONTAINER * extent.containers


def parquet_pages(footer_bytes: int, page_bytes: int, batch_bytes: int, path: Path) -> Need:
    """A page is held packed and unpacked, and a batch's arrays double as they grow."""
    return Need(24 * footer_bytes + 2 * page_bytes + 2 * batch_bytes, f"a page of {path}")


def arrow_batch(stored_bytes: int, unpacked_bytes: int, path: Path) -> Need:
    return Need(stored_bytes + unpacked_bytes, f"a batch of {path}")


def workbook(parts: Iterable[tuple[str, int]], path: Path) -> Need:
    """The library loads the one table of all cells' texts, and leaves an element for each row."""
    sizes = (size * (8 if "strings" in name.lower() else 1) for name, size in parts)
    return Need(sum(sizes), f"reading {path}")


def ram_file(more_bytes: int, path: Path) -> Need:
    return Need(more_bytes, f"a file in {path}, which is in RAM")


def token_file_bytes(tokens: int, records: int) -> int:
    """Its table of records is written twice."""
    return 4 * tokens + 64 * records


def audit_listing_bytes(records: int) -> int:
    """A line of JSON for each, with its scores and its file's name."""
    return 512 * records


def merging() -> Need:
    """A few rows, the streams' buffers and the tables of tensors."""
    return Need(32 * MIB, "merging")
