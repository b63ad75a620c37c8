"""Thrift's compact encoding, in which Parquet describes its files.

Each reader takes the data and a place in it, and returns what it read and the place after that.
It raises IndexError if the data ends first, and TypeError if it is not Thrift.
"""

from typing import Any

TRUE, FALSE, BYTE, I64, DOUBLE, BINARY, LIST, SET, STRUCT = 1, 2, 3, 6, 7, 8, 9, 10, 12

Struct = dict[int, Any]
"""By the numbers of its fields."""


def read_struct(data: bytes, at: int, until: int | None = None) -> tuple[Struct, int]:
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


def read_list_header(data: bytes, at: int) -> tuple[tuple[int, int], int]:
    """The number of items, and their kind."""
    count, kind = divmod(data[at], 16)
    count, at = (count, at + 1) if count < 15 else _number(data, at + 1)
    return (count, kind), at


def list_header(count: int, kind: int) -> bytes:
    """For fewer than 2**28 items."""
    low = ((count >> shift) & 0x7F | 0x80 for shift in (0, 7, 14))
    return bytes([0xF0 | kind, *low, count >> 21])


def _number(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
    raise TypeError


def _value(data: bytes, at: int, kind: int) -> tuple[Any, int]:
    if BYTE < kind <= I64:
        number, at = (data[at], at + 1) if data[at] < 0x80 else _number(data, at)
        return (number >> 1) ^ -(number & 1), at
    if kind == STRUCT:
        return read_struct(data, at)
    if kind == BINARY:
        size, at = _number(data, at)
        return data[at : at + size], at + size
    if kind in (LIST, SET):
        (count, inner), at = read_list_header(data, at)
        items = []
        for _ in range(count):
            item, at = _value(data, at, inner)
            items.append(item)
        return items, at
    if kind in (TRUE, FALSE, BYTE, DOUBLE):
        return data[at], at + (8 if kind == DOUBLE else 1)
    raise TypeError
