"""A whole table in one JSON object, as pandas' `to_json` and `to_dict` lay it out."""

from collections.abc import Iterable
from typing import Any

from tiercel.dataset.columns import KINDS, Columns

WRAPPERS = ("data", "train", "records", "rows", "examples", "items")


def rows_in(document: dict[str, Any], columns: Columns) -> Iterable[Any] | None:
    """None if the object is no table, and so is to be taken for a record."""
    values = list(document.values())
    layout = columns.layout_of(tuple(document))
    if values and all(isinstance(value, dict) for value in values):
        labels = dict.fromkeys(label for value in values for label in value)
        if not layout and columns.layout_of(tuple(labels)):
            return values
        if labels.keys() & {"role", "from"}:
            return None
        return ({name: cells.get(label) for name, cells in document.items()} for label in labels)
    if layout:
        deciding = document[layout.keys[KINDS[layout.kind][0][0]]]
        if not _all_of(values, list) or len(set(map(len, values))) > 1:
            return None
        is_column = deciding and (_all_of(deciding, str) or _all_of(deciding, list))
        return _named(list(document), zip(*values, strict=True)) if is_column else None
    names, rows = document.get("columns"), document.get("data")
    if isinstance(names, list) and _all_of(rows, list):
        fits = all(len(row) == len(names) for row in rows or [])
        return _named(list(map(str, names)), rows or []) if fits else None
    for key, value in document.items():
        if key.lower() in WRAPPERS and value and _all_of(value, dict):
            for other in document:
                if other != key:
                    columns.note_unread(other)
            return list(value)
    return None


def _all_of(items: Any, kind: type) -> bool:
    return isinstance(items, list) and all(isinstance(item, kind) for item in items)


def _named(names: list[str], rows: Iterable[Iterable[Any]]) -> Iterable[dict[str, Any]]:
    return (dict(zip(names, row, strict=True)) for row in rows)
