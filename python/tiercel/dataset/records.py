"""The kinds of record. Each becomes one document."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

SURROGATE = re.compile("[\ud800-\udfff]")
Message = dict[str, Any]
Span = tuple[int, int]


class Broken(Exception):
    """A fault of one record, which --skip-broken passes over. Its catcher adds the place."""


class Unsupported(Exception):
    """What a sound record holds and training cannot use. It is never skipped."""


@dataclass(frozen=True)
class TextRecord:
    blocks: Iterable[str]
    """To be used up before the next record is read."""


@dataclass(frozen=True)
class PairRecord:
    prompt: str
    completion: str


@dataclass(frozen=True)
class ChatRecord:
    messages: list[Message]
    answers: list[int]
    """The indices of the assistant's messages that are to be learned."""
    variables: dict[str, Any]
    """For the template: `tools`, and the record's own arguments."""
    is_alpaca: bool = False
    forbidden: tuple[int, ...] = ()
    """The indices of the assistant's messages that the record says are not to be learned."""
    beside_pair: tuple[str, ...] = ()
    """The fields but for which the last two messages would be a PairRecord."""


@dataclass(frozen=True)
class IdRecord:
    ids: list[int]
    is_target: bytes
    """Empty if all are."""


Record = TextRecord | PairRecord | ChatRecord | IdRecord


def shared_length(first: str, second: str) -> int:
    """Of the start that both have."""
    return bisect_left(range(len(first)), True, key=lambda n: not second.startswith(first[: n + 1]))


def check_characters(text: str) -> str:
    if not text.isascii() and (half := SURROGATE.search(text)):
        raise Broken(
            f"the text has half a character, {half[0]!a}. Remove it, or restore the other half of "
            "its surrogate pair."
        )
    return text
