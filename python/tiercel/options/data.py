"""How records are read, and how chats become tokens."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from tiercel.options import values
from tiercel.options.base import OptionSet, option, python_option
from tiercel.options.values import flag

DATA = "the data"
FIELDS = (
    "text",
    "prompt",
    "completion",
    "messages",
    "system",
    "tools",
    "instruction",
    "input",
    "output",
    "input_ids",
    "labels",
    "context",
    "history",
    "reasoning",
    "label",
    "weight",
)
NO_TEMPLATE = "none"
DEFAULT_TURNS = "assistant"
TURNS = (DEFAULT_TURNS, "last", "all")
DROPPABLE = ("reasoning", "tools", "system", "media")
WEIGHT_RANGE = (1e-9, 1e9)
Template = str | dict[str, str]
"""A name, a path or a text; or the texts by name, as a checkpoint keeps them."""


def _pairs(value: Any, example: str, separator: str | None = None) -> list[tuple[str, str]]:
    texts = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(text, str) for text in texts):
        items = [
            item for text in texts for item in (text.split(separator) if separator else [text])
        ]
        if all("=" in item for item in items):
            return [(name.strip(), rest) for name, _, rest in (i.partition("=") for i in items)]
    raise ValueError(f"pairs such as {example}")


def _columns(value: Any) -> dict[str, str]:
    example = "prompt=question,completion=answer"
    pairs = value.items() if isinstance(value, Mapping) else _pairs(value, example, ",")
    named = {str(field).lower(): str(column) for field, column in pairs}
    if not named.keys() <= set(FIELDS):
        raise ValueError(f"pairs such as {example}, for the fields {', '.join(FIELDS)}")
    return named


def _literal(text: str) -> object:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


def _template_arguments(value: Any) -> dict[str, object]:
    if not isinstance(value, Mapping):
        value = {name: _literal(text) for name, text in _pairs(value, "enable_thinking=false")}
    try:
        # Templates are untrusted, so they get plain data and no object with methods of its own.
        return dict(json.loads(json.dumps(dict(value))))
    except (TypeError, ValueError, RecursionError):
        raise ValueError("values that JSON can hold; put a date in quotes") from None


def _weights(value: Any) -> tuple[float, ...]:
    try:
        items = value.split(",") if isinstance(value, str) else value
        weights = tuple(map(values.real_number, items))
    except (TypeError, ValueError):
        weights = ()
    if not weights or not WEIGHT_RANGE[0] <= min(weights) <= max(weights) <= WEIGHT_RANGE[1]:
        raise ValueError("a positive weight for each DATA, such as 3,1")
    return weights


def _parts(value: Any) -> tuple[str, ...]:
    texts = value if isinstance(value, list | tuple | set) else [value]
    named = {name.strip().lower() for text in texts for name in str(text).split(",")}
    if not named <= set(DROPPABLE):
        raise ValueError(f"some of {','.join(DROPPABLE)}")
    return tuple(part for part in DROPPABLE if part in named)


def _template(value: Any) -> Template:
    if isinstance(value, Mapping) and "default" in value:
        return {str(name): str(text) for name, text in value.items()}
    return value if isinstance(value, str) and value else str(values.path(value))


@dataclass(frozen=True, kw_only=True)
class ChatOptions(OptionSet):
    chat_template: Template | None = python_option(
        DATA,
        _template,
        "TEMPLATE",
        "plain, chatml, alpaca, a file or a model's folder; none joins a prompt and its "
        "completion as they are (the model's own)",
    )
    template_arg: dict[str, object] | None = python_option(
        DATA,
        _template_arguments,
        "NAME=VALUE",
        "for the chat template, such as enable_thinking=false; repeat it for more",
        repeats=True,
    )

    @property
    def joins_pairs(self) -> bool:
        """Whether a prompt and its completion are to go through no template."""
        return isinstance(self.chat_template, str) and self.chat_template.lower() == NO_TEMPLATE


@dataclass(frozen=True, kw_only=True)
class DataOptions(ChatOptions):
    ARGUMENTS: ClassVar = {**OptionSet.ARGUMENTS, "data": values.places}

    columns: dict[str, str] | None = python_option(
        DATA,
        _columns,
        "FIELD=NAME,...",
        "where the fields are, such as prompt=question,completion=answer (detected)",
        repeats=True,
    )
    mix: tuple[float, ...] | None = python_option(
        DATA, _weights, "W1,W2,...", "each DATA's share of the rows (each record once)"
    )
    train_on: str | None = python_option(
        DATA,
        values.one_of(*TURNS),
        "|".join(TURNS),
        f"the turns whose tokens are targets ({DEFAULT_TURNS})",
    )
    drop: tuple[str, ...] | None = python_option(
        DATA,
        _parts,
        "PART,...",
        "train without reasoning, tools, system or media, where they cannot be kept (refuse)",
        repeats=True,
    )
    skip_broken: bool | None = python_option(
        DATA, flag, "", "leave out broken records, and count them"
    )
    allow_truncation: bool | None = option(
        DATA, flag, "", "go on even if rows cut off targets (over {lost_share:.0%} with --seq-len)"
    )
    no_cache: bool | None = python_option(DATA, flag, "", "neither use nor keep cached tokens")
