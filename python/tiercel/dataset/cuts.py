"""Cuts text of any length into pieces that give the tokens of the whole.

No place is safe to cut for every tokenizer: some mark the start of the text, and some merge
across spaces. So each cut is tried on the text around it, and each piece starts with the end of
the piece before, whose tokens are left out again.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from tiercel.dataset.records import Broken

PIECE_CHARS = 1 << 14
CONTEXT_CHARS = 64
SEARCH_CHARS = 1 << 10
LONGEST_PIECE_CHARS = 1 << 21
WORD_END = re.compile(r"\w(?= )")
WORD_TRIES = 4
OTHER_TRIES = 16

Encode = Callable[[str], list[int]]


class Piece(NamedTuple):
    text: str
    start: int = 0
    """Of `text`, in the whole."""
    repeated_tokens: int = 0
    is_last: bool = True


def cut_text(blocks: Iterable[str], encode: Encode) -> Iterator[Piece]:
    text, start, repeated = "", 0, 0
    wanted = PIECE_CHARS
    for block in blocks:
        for at in range(0, len(block), PIECE_CHARS):
            text += block[at : at + PIECE_CHARS]
            while len(text) >= wanted + SEARCH_CHARS + CONTEXT_CHARS:
                if (cut := _find_cut(text, wanted, encode)) is None:
                    wanted = _look_further(wanted)
                    continue
                yield Piece(text[:cut], start, repeated, is_last=False)
                text, start = text[cut - CONTEXT_CHARS :], start + cut - CONTEXT_CHARS
                repeated, wanted = len(encode(text[:CONTEXT_CHARS])), PIECE_CHARS
    yield Piece(text, start, repeated)


class Seam(NamedTuple):
    """A place where text is tokenized in two, as a prompt and what is generated after it are."""

    at: int
    anchor: str
    """Stands before the second half, so that it is not tokenized as the start of a text."""


def cut_at_seam(text: str, seam: Seam, encode: Encode) -> Iterator[Piece]:
    for piece in cut_text([text[: seam.at]], encode):
        yield piece._replace(is_last=False)
    for piece in cut_text([seam.anchor + text[seam.at :]], encode):
        repeated = piece.repeated_tokens if piece.start else len(encode(seam.anchor))
        start = piece.start + seam.at - len(seam.anchor)
        yield piece._replace(start=start, repeated_tokens=repeated)


def _look_further(wanted: int) -> int:
    if wanted > LONGEST_PIECE_CHARS:
        raise Broken(
            f"over {LONGEST_PIECE_CHARS:,} characters in a row have no boundary between tokens "
            "that is certain. Shorten that run of white space, digits or repeated text."
        )
    return wanted + SEARCH_CHARS


def _find_cut(text: str, wanted: int, encode: Encode) -> int | None:
    def tokens_after(cut: int, context: int) -> list[int] | None:
        """None unless the tokens before the cut are the same whether or not more follows."""
        left = encode(text[cut - context : cut])
        both = encode(text[cut - context : cut + CONTEXT_CHARS])
        return both[len(left) :] if both[: len(left)] == left else None

    for word in islice(WORD_END.finditer(text, wanted, wanted + SEARCH_CHARS), WORD_TRIES):
        if tokens_after(word.end(), CONTEXT_CHARS):
            return word.end()
    for cut in range(wanted, wanted + OTHER_TRIES):
        if _is_within_run(text, cut):
            continue
        following = tokens_after(cut, CONTEXT_CHARS)
        if following and following == tokens_after(cut, CONTEXT_CHARS + 1):
            return cut
    return None


def _is_within_run(text: str, cut: int) -> bool:
    """How white space, repeats and digits are split depends on where their run starts or ends."""
    context = text[cut - CONTEXT_CHARS : cut]
    is_repeat = context[CONTEXT_CHARS // 2 :] in context[:-1]
    return context[-1].isspace() or is_repeat or context.isnumeric()


def has_likely_cut(text: str) -> bool:
    """Whether it has a place that is tried. Only a tokenizer can tell whether that holds."""
    tries = range(CONTEXT_CHARS, min(CONTEXT_CHARS + OTHER_TRIES, len(text)))
    return bool(WORD_END.search(text)) or not all(_is_within_run(text, cut) for cut in tries)
