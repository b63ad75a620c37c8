"""What the headers of an Arrow file say of its batches. pyarrow tells that once it has read one.

A header is a FlatBuffer, whose tables hold their fields by number.
"""

import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

FILE_MAGIC = b"ARROW1\0\0"
CONTINUATION = b"\xff\xff\xff\xff"
SCHEMA, DICTIONARY, BATCH = 1, 2, 3
LONGEST_HEADER_BYTES = 1 << 26


class Message(NamedTuple):
    names: list[str]
    """Of the columns, in the first message."""
    rows: int = 0
    stored_bytes: int = 0
    unpacked_bytes: int = 0
    """0 unless it is compressed."""
    is_dictionary: bool = False


class _Table:
    def __init__(self, data: bytes, pointer: int) -> None:
        self._data = data
        self._at = self._follow(pointer)

    def number(self, field: int, form: str) -> int:
        return self._read(form, at) if (at := self.place(field)) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self.place(field))

    def text(self, field: int) -> str:
        places = self.items(field, 1)
        return self._data[places.start : places.stop].decode()

    def items(self, field: int, size: int) -> range:
        """The places of a vector's items."""
        if not (pointer := self.place(field)):
            return range(0)
        at = self._follow(pointer)
        return range(at + 4, at + 4 + size * self._read("<I", at), size)

    def place(self, field: int) -> int:
        """0 if the field is absent."""
        index, entry = self._at - self._read("<i", self._at), 4 + 2 * field
        offset = self._read("<H", index + entry) if entry < self._read("<H", index) else 0
        return offset and self._at + offset

    def _follow(self, pointer: int) -> int:
        return pointer + self._read("<I", pointer)

    def _read(self, form: str, at: int) -> int:
        return int(struct.unpack_from(form, self._data, at)[0])


def seek_stream(file: IO[bytes]) -> int:
    """Arrow's file format is its stream format between a mark and an index."""
    file.seek(0)
    return file.seek(len(FILE_MAGIC) if file.read(len(FILE_MAGIC)) == FILE_MAGIC else 0)


def read_messages(file: IO[bytes]) -> Iterator[Message]:
    """It ends early at damage, which is for pyarrow to describe."""
    size = file.seek(0, 2)
    seek_stream(file)
    while True:
        word = file.read(4)
        length = int.from_bytes(file.read(4) if word == CONTINUATION else word, "little")
        if not 0 < length <= LONGEST_HEADER_BYTES:
            return
        data, body = file.read(length), file.tell()
        try:
            message = _describe(data, file)
        except (struct.error, ValueError, OSError):
            return
        if not 0 <= message.stored_bytes <= size - body:
            return
        yield message
        file.seek(body + message.stored_bytes)


def _describe(data: bytes, file: IO[bytes]) -> Message:
    message = _Table(data, 0)
    kind, header, body = message.number(1, "B"), message.table(2), file.tell()
    if kind == SCHEMA:
        return Message([_Table(data, field).text(0) for field in header.items(1, 4)])
    batch = header.table(1) if kind == DICTIONARY else header
    unpacked = 0
    for buffer in batch.items(2, 16) if batch.place(3) else ():
        offset, length = struct.unpack_from("<qq", data, buffer)
        if length:  # A compressed buffer starts with its real length.
            file.seek(body + offset)
            unpacked += max(struct.unpack("<q", file.read(8))[0], length)
    return Message([], batch.number(0, "<q"), message.number(3, "<q"), unpacked, kind == DICTIONARY)
