"""Joins the answers of a record into as few examples as keep each after its own prompt."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from tiercel.dataset.cuts import CONTEXT_CHARS, Seam
from tiercel.dataset.records import Span, check_characters, shared_length
from tiercel.dataset.tokenizer import ModelTokenizer

HEAD_CHARS = 24
"""Of an answer, after its white space: more than a token that begins in the prompt takes."""


class Example(NamedTuple):
    text: str
    targets: list[Span]
    seam: Seam | None = None


def any_of(markers: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(markers, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class Boundaries:
    """Tries the tokenizer on the text where a prompt and its answer meet."""

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer = tokenizer
        self._markers = any_of(tokenizer.markers)
        self._encode_tail = lru_cache(256)(tokenizer.encode)

    def meet(self, prompt: str, answer: str) -> tuple[int, Seam | None]:
        """Where the answer's tokens begin, and a seam if it would change those of the prompt."""
        tail = prompt[-CONTEXT_CHARS:]
        # Nothing merges across a special token, and from one on, all prompts end alike.
        tail = tail[max((found.start() for found in self._markers.finditer(tail)), default=0) :]
        if not (tail_ids := self._encode_tail(tail)):
            return len(prompt), None
        head = answer[: len(answer) - len(answer.lstrip()) + HEAD_CHARS]
        both = self._tokenizer.encode(tail + head)
        if both[: len(tail_ids)] != tail_ids:
            return len(prompt), Seam(len(prompt), self._anchor(tail_ids, head, both))
        if not head[:1].isspace():
            return len(prompt), None
        # Some special tokens swallow the white space that follows them.
        offsets = self._tokenizer.library.encode(tail + head, add_special_tokens=False).offsets
        return len(prompt) + max(offsets[len(tail_ids) - 1][1] - len(tail), 0), None

    def _anchor(self, tail_ids: list[int], head: str, both: list[int]) -> str:
        encode, decode = self._tokenizer.encode, self._tokenizer.library.decode
        for anchor in ("", "\n", "\0", *list(self._tokenizer.markers)[:1]):
            alone, joined = encode(anchor), encode(anchor + head)
            apart = tail_ids + joined[len(alone) :]
            if joined[: len(alone)] == alone and decode(apart, False) == decode(both, False):
                return anchor
        return ""


@dataclass
class _Stored:
    shared: int
    """How much of its text is the start of the example before. `rest` is the remainder."""
    rest: str = ""
    targets: list[Span] = field(default_factory=list)
    seam: Seam | None = None


class Examples:
    """Of one record. Each may repeat most of the one before, so only what differs is held."""

    def __init__(self, boundaries: Boundaries) -> None:
        self._boundaries = boundaries
        self._stored: list[_Stored] = []
        self._text = ""
        """Of the last example."""
        self._answered = 0
        """Where its last answer stops."""

    def __iter__(self) -> Iterator[Example]:
        text = ""
        for stored in self._stored:
            text = text[: stored.shared] + stored.rest
            yield Example(text, stored.targets, stored.seam)

    def __len__(self) -> int:
        return len(self._stored)

    def is_continued_by(self, text: str) -> bool:
        # After a seam, the tokens are not those that a later prompt has.
        is_open = bool(self._stored) and self._stored[-1].seam is None
        return is_open and text.startswith(self._text[: self._answered])

    def add(self, prompt: str, answer: str, trailer: str, learned_from: int | None = None) -> None:
        """With `learned_from`, the prompt is learned too from there on, and the trailer."""
        text = check_characters(prompt + answer + trailer)
        if not self.is_continued_by(prompt):
            self._stored.append(_Stored(shared_length(self._text, prompt)))
        last = self._stored[-1]
        self._text, last.rest = text, text[last.shared :]
        self._answered = len(prompt) + len(answer)
        begin, last.seam = self._boundaries.meet(prompt, answer) if answer else (0, None)
        if learned_from is not None:
            last.targets = [(last.targets[0][0] if last.targets else learned_from, len(text))]
        elif answer:
            last.targets.append((begin, self._answered))
