"""Values as tables and careless writers hold them: lists as text, text as numbers."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any, TypeVar

from tiercel.dataset.records import Broken, check_characters
from tiercel.dataset.rows import parse_json

MOST_LITERAL_CHARS = 1 << 18
PYTHON_LITERAL = re.compile(r"\s*[\[{][\[{(\s]*'")
Structure = TypeVar("Structure", list[Any], dict[str, Any])


def has_value(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    if isinstance(value, float):
        return not math.isnan(value)
    return bool(value) or isinstance(value, int)


def text_of(value: Any, name: str) -> str:
    """A spreadsheet or pandas makes a number or a truth value of an answer such as 2.5."""
    if isinstance(value, str):
        return check_characters(value)
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)
    raise Broken(f"{name} is not a string. Put it in quotes, or name another with --columns.")


def unpacked(value: Any, name: str) -> Any:
    """The list or object that a cell holds: as JSON, or as pandas prints it."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except json.JSONDecodeError as error:
        if len(value) <= MOST_LITERAL_CHARS and PYTHON_LITERAL.match(value):
            with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                return parse_json(json.dumps(ast.literal_eval(value.strip())))
        raise Broken(f"{name} is text, and not JSON ({error.msg}). Write it as JSON.") from None


def structured(value: Any, name: str, kind: type[Structure]) -> Structure:
    if not isinstance(value := unpacked(value, name), kind):
        raise Broken(f"{name} is not {'a list' if kind is list else 'an object'}. Make it one.")
    return value


def objects_in(value: Any, name: str) -> list[dict[str, Any]]:
    """Of a list of objects, or of one alone."""
    items = unpacked(value, name)
    listed = items if isinstance(items, list) else [items]
    return [structured(item, f"an entry of {name}", dict) for item in listed]
