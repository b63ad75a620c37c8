"""From a row's keys and values to a record."""

import shlex
from typing import Any

from tiercel.dataset.cells import has_value, structured, text_of
from tiercel.dataset.columns import (
    INVERTED,
    KINDS,
    MASKS,
    WEIGHT_COLUMNS,
    Columns,
    Layout,
    plain_key,
)
from tiercel.dataset.content import refuse_media
from tiercel.dataset.exchanges import alpaca_of, chat_of, completion_of
from tiercel.dataset.flags import switch_of, verdict_of
from tiercel.dataset.records import Broken, IdRecord, Record, TextRecord, Unsupported
from tiercel.options.data import DataOptions

IGNORED_LABEL = -100


def record_of(row: dict[str, Any], columns: Columns, options: DataOptions) -> Record:
    layout = _layout_of(row, columns)
    needed = KINDS[layout.kind][0]
    fields = {f: row[key] for f, key in layout.keys.items() if f in needed or has_value(row[key])}
    for key in layout.others:
        if key not in columns.unread and has_value(row[key]):
            columns.note_unread(key)
    match layout.kind:
        case "text":
            text = fields["text"]  # A fraction is no document, but a sign of the wrong column.
            return TextRecord([text_of(None if isinstance(text, float) else text, "text")])
        case "ids":
            return _ids(fields)
        case "preference":
            raise _refuse_pair(layout, fields)
    if "media" not in (options.drop or ()):
        for key in layout.media:
            if has_value(row[key]) and row[key] != "[]":
                raise refuse_media(f"the record has {key[:40]!r}")
    for field in ("label", "weight"):
        if field in fields and _means_something_else(field, layout.keys[field], fields[field]):
            del fields[field]
            columns.note_unread(layout.keys[field])
    _check_wanted(layout, fields)
    if layout.kind == "chat":
        is_chosen = any("rejected" in plain_key(key) for key in layout.others)
        chat = chat_of(fields, options, only_last=is_chosen)
        if "reply" not in fields:
            return chat
        if chat.messages[-1]["role"] == "assistant":
            columns.note_unread(layout.keys["reply"])
            return chat
        messages = structured(fields["messages"], "messages", list)
        fields |= {"prompt": messages, "completion": fields["reply"]}
    return alpaca_of(fields, options) if layout.kind == "alpaca" else completion_of(fields, options)


def _layout_of(row: dict[str, Any], columns: Columns) -> Layout:
    """A table has every column in every row, so those with a value decide, after --columns."""
    layout = columns.layout_of(tuple(key for key, value in row.items() if has_value(value)))
    if columns.named and not (layout and layout.is_named):
        whole = columns.layout_of(tuple(row))
        layout = whole if whole and whole.is_named else layout
    if layout is None:
        present = tuple(key for key, value in row.items() if not _is_null(value))
        layout = columns.layout_of(present) or columns.layout_of(tuple(row))
    if layout is None:
        raise Broken(f"the record's keys are {columns.describe_mismatch(row)}")
    for field in KINDS[layout.kind][0]:
        if _is_null(row[key := layout.keys[field]]):
            raise Broken(f"{key} is null. Give it a value, or remove the record.")
    return layout


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and not has_value(value))


def _means_something_else(field: str, key: str, value: Any) -> bool:
    """Such as a label that is a topic, or a loss that was measured."""
    if field == "label":
        return verdict_of(value) is None
    return switch_of(value) is None and plain_key(key) not in WEIGHT_COLUMNS


def _check_wanted(layout: Layout, fields: dict[str, Any]) -> None:
    if "label" in fields and not verdict_of(fields["label"]):
        raise Broken(
            f"this is preference data: its {layout.keys['label']} marks the answer as bad, and "
            "Tiercel can only learn good ones. Remove such records, or give --columns label= if "
            "the column means something else."
        )
    if "weight" not in fields:
        return
    is_on = switch_of(fields["weight"])
    if is_on is None or is_on == (plain_key(layout.keys["weight"]) in INVERTED):
        has = f"the record has {layout.keys['weight']} {str(fields['weight'])[:40]}"
        ignore = "give --columns weight= to ignore the column"
        if is_on is None:
            raise Unsupported(f"{has}, and all records count alike. Make it 1, or {ignore}.")
        raise Broken(f"{has}, so it is not to be learned. Remove it, or {ignore}.")


def _refuse_pair(layout: Layout, fields: dict[str, Any]) -> Unsupported:
    chosen, rejected = layout.keys["chosen"], layout.keys["rejected"]
    if "question" in fields:
        named, learned = f"prompt={layout.keys['question']},completion={chosen}", "answers"
    elif isinstance(fields["chosen"], list) or str(fields["chosen"]).lstrip().startswith("[{"):
        named, learned = f"messages={chosen}", "answers"
    else:
        named, learned = f"text={chosen}", "texts, from start to end"
    return Unsupported(
        f"this is preference data, with {chosen!r} and {rejected!r}, and Tiercel cannot learn from "
        f"what is rejected. To learn the chosen {learned}, give --columns {shlex.quote(named)}"
    )


def _ids(fields: dict[str, Any]) -> IdRecord:
    ids = _numbers(fields["input_ids"], "input_ids", {int})
    lists = {name: _numbers(fields[name], name, {int, bool}) for name in MASKS if name in fields}
    for name, numbers in lists.items():
        if len(numbers) != len(ids):
            raise Broken(
                f"there are {len(ids)} input_ids and {len(numbers)} {name}. Give one for each id."
            )
    if 0 in (attended := lists.pop("attention_mask", [])):
        ids = _without_padding(ids, attended)
        lists = {name: _without_padding(numbers, attended) for name, numbers in lists.items()}
    if (labels := lists.pop("labels", ids)) != ids:
        for index, (token, label) in enumerate(zip(ids, labels, strict=True)):
            if label not in (token, IGNORED_LABEL):
                raise Broken(
                    f"labels[{index}] is {label}, and its token {token}. Give each label as the "
                    f"token itself or {IGNORED_LABEL}, not shifted."
                )
        lists["labels"] = [label != IGNORED_LABEL for label in labels]
    return IdRecord(ids, bytes(map(all, zip(*lists.values(), strict=True))))


def _without_padding(numbers: list[int], attended: list[int]) -> list[int]:
    return [number for number, kept in zip(numbers, attended, strict=True) if kept]


def _numbers(value: Any, name: str, types: set[type]) -> list[int]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = structured(value, name, list)
    if isinstance(value, list):
        if set(map(type, value)) <= types:
            return value
        # pandas turns a column of whole numbers into floats if any is missing.
        if all(type(n) in types or (type(n) is float and n.is_integer()) for n in value):
            return list(map(int, value))
    raise Broken(f"{name} is not a list of whole numbers. Write it like [464, 3290].")
