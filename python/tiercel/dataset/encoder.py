"""Tokenizes batches of text on all cores, while the caller reads the next."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from operator import itemgetter
from typing import Any, NamedTuple

from tiercel import _engine
from tiercel.dataset.cuts import PIECE_CHARS, Piece, Seam, cut_at_seam, cut_text
from tiercel.dataset.records import Broken, Span
from tiercel.dataset.rows import Place
from tiercel.dataset.tokenizer import ModelTokenizer
from tiercel.errors import UserError
from tiercel.memory import needs
from tiercel.memory.budget import Budget

THREAD_BATCH_BYTES = 1 << 18
RECORD_OVERHEAD_BYTES = 32
"""What a record's own objects cost, as if it were this much more text."""


class Document(NamedTuple):
    place: Place
    file: int
    targets: list[Span] | None = None
    """In characters. A token that overlaps one is a target. None makes all tokens targets."""
    is_whole: bool = False
    gets_start: bool = True
    gets_end: bool = True
    """A chat's template writes the start and end-of-text tokens itself."""
    seam: Seam | None = None
    continues_record: bool = False


Batch = list[tuple[Document, Piece]]
Append = Callable[[list[int], bytes, Place], None]


class Encoder:
    def __init__(
        self,
        tokenizer: ModelTokenizer,
        budget: Budget,
        threads: int,
        append: Append,
        end_document: Callable[[int, int, bool, bool], None],
    ) -> None:
        self._tokenizer = tokenizer
        self._budget = budget
        self._append = append
        self._end_document = end_document
        budget.admit(needs.tokenizing())
        share = max(budget.spare_bytes(), 0) // 4
        threads = min(threads, 1 + share // needs.THREAD_BYTES)
        _engine.use_own_cpus()
        if threads < _engine.usable_cores():
            os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
        self._batch_bytes = min(
            share // needs.BATCH_BYTES_PER_TEXT_BYTE, threads * THREAD_BATCH_BYTES
        )
        # With two, cores that have finished their part of one batch go on with the next.
        self._workers = ThreadPoolExecutor(2)
        self._batch: Batch = []
        self._held_bytes = 0
        self._running: tuple[Batch, Future[list[Any]]] | None = None
        self._last_id: int | None = None
        budget.give_way = self._give_way

    def add(self, document: Document, blocks: Iterable[str]) -> None:
        encode, seam = self._tokenizer.encode, document.seam
        pieces = cut_at_seam("".join(blocks), seam, encode) if seam else cut_text(blocks, encode)
        try:
            for piece in pieces:
                self._add_piece(document, piece)
        except Broken as broken:  # Too late to skip: a part of the record may be written.
            raise UserError(f"{document.place}: {broken}") from None

    def drain(self) -> None:
        """Writes everything that has been added."""
        self._advance()
        self._advance()

    def close(self) -> None:
        self._budget.give_way = None
        self._workers.shutdown(cancel_futures=True)

    def _give_way(self, wanted_bytes: int) -> None:
        batches_bytes = self._batch_bytes * needs.BATCH_BYTES_PER_TEXT_BYTE
        if wanted_bytes + batches_bytes > self._budget.spare_bytes():
            self.drain()
            left = max(self._budget.spare_bytes() - wanted_bytes, 0)
            self._batch_bytes = min(self._batch_bytes, left // needs.BATCH_BYTES_PER_TEXT_BYTE)

    def _add_piece(self, document: Document, piece: Piece) -> None:
        size = len(piece.text) if piece.text.isascii() else len(piece.text.encode())
        is_unbroken = len(piece.text) > 2 * PIECE_CHARS
        if is_unbroken:
            self.drain()
            self._budget.admit(needs.unbroken_text(size, document.place))
        self._batch.append((document, piece))
        self._held_bytes += size + RECORD_OVERHEAD_BYTES
        if is_unbroken:
            self.drain()
        elif self._held_bytes >= self._batch_bytes:
            self._advance()

    def _advance(self) -> None:
        batch, self._batch, self._held_bytes = self._batch, [], 0
        finished = self._running
        self._running = (batch, self._workers.submit(self._encode, batch)) if batch else None
        if finished:
            for (document, piece), encoding in zip(finished[0], finished[1].result(), strict=True):
                self._write(document, piece, encoding)

    def _encode(self, batch: Batch) -> list[Any]:
        library = self._tokenizer.library
        needs_offsets = any(document.targets is not None for document, _ in batch)
        encode = library.encode_batch if needs_offsets else library.encode_batch_fast
        try:
            return list(encode([piece.text for _, piece in batch], add_special_tokens=False))
        except Exception:  # The library has no error class, and does not say which text failed.
            for document, piece in batch:
                try:
                    self._tokenizer.encode(piece.text)
                except Broken as broken:
                    raise UserError(f"{document.place}: {broken}") from None
            raise

    def _write(self, document: Document, piece: Piece, encoding: Any) -> None:
        ids = encoding.ids[piece.repeated_tokens :]
        flags = b""
        if document.targets is not None:
            flags = _target_flags(encoding.offsets, document.targets, piece)
        if ids:
            if self._last_id is None and document.gets_start:
                started = self._tokenizer.with_start(ids)
                ids, flags = started, flags and bytes(len(started) - len(ids)) + flags
            self._append(ids, flags, document.place)
            self._last_id = ids[-1]
        if not piece.is_last:
            return
        # Empty text gets no special tokens either.
        if document.gets_end and self._last_id is not None:
            after, end = self._tokenizer.after, self._tokenizer.end_of_text
            if end is not None and (after or self._last_id != end):
                after = [*after, end]
            self._append(after, b"", document.place)
        self._end_document(
            document.file, document.place.line, document.is_whole, document.continues_record
        )
        self._last_id = None


def _target_flags(offsets: list[Span], targets: list[Span], piece: Piece) -> bytes:
    flags = bytearray(len(offsets))
    for begin, end in targets:
        if begin < end:
            first = bisect_right(offsets, begin - piece.start, key=itemgetter(1))
            after = bisect_left(offsets, end - piece.start, key=itemgetter(0))
            flags[first:after] = b"\1" * (after - first)
    return bytes(flags[piece.repeated_tokens :])
