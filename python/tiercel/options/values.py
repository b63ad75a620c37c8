"""Readers of one option's value, as typed on a command line or passed from Python.

Each raises ValueError with what it expected. The engine decides which numbers make sense.
"""

import math
import operator
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from tiercel import _engine
from tiercel.errors import UserError

Value = TypeVar("Value")
Reader = Callable[[Any], Value]

UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
LONGEST_SECONDS = 3650 * UNIT_SECONDS["d"]
NUMBER = r"(\d{1,12}(?:\.\d+)?)"
WITH_UNITS = re.compile("".join(f"(?:{NUMBER}{unit})?" for unit in UNIT_SECONDS))
CLOCK = re.compile(r"(?:(\d{1,9})-)?(\d{1,9}):(\d\d):(\d\d)")


def whole_number(value: Any, bits: int = 31) -> int:
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        number = -1
    if isinstance(value, bool) or not 0 <= number < 2**bits:
        raise ValueError(f"a whole number that is not negative, below 2^{bits}")
    return number


def seed(value: Any) -> int:
    return whole_number(value, bits=64)


def real_number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number):
        raise ValueError("a number")
    return number


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("True or False")
    return value


def size(value: Any) -> int:
    try:
        return _engine.parse_bytes(str(value), "")
    except (UserError, TypeError):
        raise ValueError("a positive number and a unit, such as 4GiB") from None


def path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("a path")
    return Path(os.path.expanduser(value))


def duration(value: Any) -> float:
    """In seconds."""
    text = str(value.total_seconds() if isinstance(value, timedelta) else value).lower()
    text += "s" if re.fullmatch(NUMBER, text) else ""
    if text and (match := WITH_UNITS.fullmatch(text) or CLOCK.fullmatch(text)):
        parts = zip(match.groups("0"), UNIT_SECONDS.values(), strict=True)
        if (seconds := sum(float(count) * unit for count, unit in parts)) <= LONGEST_SECONDS:
            return seconds
    raise ValueError("a time of up to ten years, such as 90s, 30m, 1h30m or 2-12:00:00")


def places(value: Any) -> list[str]:
    """Folders or URLs. They stay text, because Path would turn s3://bucket into s3:/bucket."""
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise ValueError("a path or a list of paths")
    names = [os.path.expanduser(item) for item in items]
    if any("\ud800" <= letter <= "\udfff" for name in names for letter in name):
        raise ValueError("a name in UTF-8")
    return names


def keyword(value: Any) -> str:
    """As people type one: in any case, in the wide letters of an Asian keyboard, with a period."""
    return unicodedata.normalize("NFKC", str(value)).strip().removesuffix(".").lower()


def one_of(*choices: str) -> Reader[str]:
    def read(value: Any) -> str:
        if keyword(value) not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return keyword(value)

    return read


def several(count: int, read_one: Reader[Value], example: str) -> Reader[tuple[Value, ...]]:
    def read(value: Any) -> tuple[Value, ...]:
        items = value.split(",") if isinstance(value, str) else value
        try:
            numbers = tuple(map(read_one, items)) if isinstance(items, Iterable) else ()
        except ValueError:
            numbers = ()
        if len(numbers) != count:
            raise ValueError(f"{count} numbers, such as {example}")
        return numbers

    return read
