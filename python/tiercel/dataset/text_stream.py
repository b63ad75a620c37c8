"""Turns tokens into text as they come."""

from collections.abc import Callable, Sequence


class TextStream:
    """Gives each piece of text once no later token can change it, up to the first of `stops`.

    A token's text depends on its neighbours: a character may span several, and some tokenizers drop
    the space before a first word. So each piece is decoded after the tokens of the piece before,
    and the first after `context`.
    """

    def __init__(
        self, decode: Callable[[list[int]], str], context: list[int], stops: Sequence[str] = ()
    ) -> None:
        self.text = ""
        self.stopped = False
        self._decode = decode
        self._context = context
        self._stops = stops
        self._waiting: list[int] = []
        self._held = ""  # Decoded, but perhaps the beginning of a stop.

    def add(self, token: int) -> str:
        """The text that is now certain, which may be none."""
        self._waiting.append(token)
        piece = self._waiting_text()
        if not piece or piece.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._context, self._waiting = self._waiting, []
        return self._release(self._held + piece, last=False)

    def finish(self) -> str:
        """The text that is still held back."""
        return self._release(self._held + self._waiting_text(), last=True)

    def _waiting_text(self) -> str:
        return self._decode(self._context + self._waiting)[len(self._decode(self._context)) :]

    def _release(self, text: str, last: bool) -> str:
        if self.stopped:
            return ""
        starts = [text.find(stop) for stop in self._stops if stop in text]
        self.stopped = bool(starts)
        if not starts and not last:
            starts = [
                start
                for start in range(len(text))
                if any(stop.startswith(text[start:]) for stop in self._stops)
            ]
        end = min(starts, default=len(text))
        self._held = text[end:]
        self.text += text[:end]
        return text[:end]
