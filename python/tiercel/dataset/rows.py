"""What the readers of all file formats are given, and what they give."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tiercel.dataset.columns import Columns
from tiercel.dataset.records import Broken, Record
from tiercel.memory.budget import Budget

MOST_RECORD_CHARS = 1 << 26
DEEPEST_NESTING = 200
TOO_LONG = f"the record has over {MOST_RECORD_CHARS:,} characters. Split it, or use a .txt file."
TOO_DEEP = f"the record is nested too deeply. Keep it within {DEEPEST_NESTING} levels."
SMALL_CHARS = 1 << 16
"""Text up to this long is handled without asking the budget."""


class Place(NamedTuple):
    file: Path
    line: int = 0
    """Or the row, where there are no lines. 0 is the whole file."""
    unit: str = "line"
    record: int = 0
    """Its number in an array, where a line may hold many."""

    def __str__(self) -> str:
        line = f", {self.unit} {self.line}" if self.line else ""
        return f"{self.file}{line}" + (f" (record {self.record})" if self.record else "")


Row = tuple[Place, dict[str, Any] | Record | Broken]


@dataclass(frozen=True)
class Reading:
    columns: Columns
    budget: Budget
    scratch: Path
    skips_broken: bool
    drops_media: bool
    reached: Callable[[int], None]
    """Is told how many of the file's bytes have been read."""


def check_nesting(value: object, text: str) -> None:
    """`text` is the JSON that `value` came from."""
    if text.count("[") + text.count("{") <= DEEPEST_NESTING:
        return
    level: list[Any] = [[value]]
    for _ in range(DEEPEST_NESTING + 1):
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for group in groups for item in group if isinstance(item, list | dict)]
        if not level:
            return
    raise Broken(TOO_DEEP)


def parse_json(text: str) -> Any:
    """Raises JSONDecodeError for bad syntax, and Broken beyond the limits."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise Broken(TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise Broken("the record has a number of thousands of digits. Put it in quotes.") from None
    check_nesting(value, text)
    return value
