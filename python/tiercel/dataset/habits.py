"""How a template begins and ends an answer, as seen by rendering short chats with it."""

import re
from collections.abc import Collection
from itertools import takewhile
from typing import NamedTuple

from tiercel.dataset.examples import any_of
from tiercel.dataset.records import Message
from tiercel.dataset.template import ANSWER, QUESTION, ChatTemplate, Variables
from tiercel.dataset.tokenizer import ModelTokenizer

PIECE = re.compile(r"<[^<>]*>|\[[^][]*\]|\w+|.", re.DOTALL)


class Markers:
    """A tokenizer's added tokens, any of which may end a turn."""

    def __init__(self, tokenizer: ModelTokenizer, stop_ids: Collection[int]) -> None:
        self.ids = tokenizer.markers
        self.end_of_text = "" if tokenizer.end_of_text is None else tokenizer.named["eos_token"]
        self.stops = {text for text, token in self.ids.items() if token in stop_ids}
        self.stops |= {self.end_of_text} - {""}
        """Those at which the model stops already."""
        self.pattern = any_of(self.ids)

    def first_in(self, text: str) -> str:
        """The one that the text begins with, if any."""
        found = self.pattern.match(text.lstrip())
        return found[0] if found else ""

    def last_in(self, text: str) -> str:
        """The one that the text ends with, if any."""
        return max((marker for marker in self.ids if text.endswith(marker)), key=len, default="")


class Ending(NamedTuple):
    answer: str
    """With its stop token."""
    stop: str
    """Empty if neither the template nor the tokenizer has one."""
    trailer: str = ""
    """What the template writes after the assistant has stopped, such as a line end."""


class Habits:
    """With given variables. `opening` has the messages that stand before the first question."""

    def __init__(
        self, template: ChatTemplate, markers: Markers, opening: list[Message], variables: Variables
    ) -> None:
        self._template = template
        self._markers = markers
        self._asked = [*opening, QUESTION]
        self._variables = variables
        self._call_stops: dict[str, bool] = {}
        before, _, after = self._render(ANSWER).partition(ANSWER["content"])
        prompt = template.try_render(self._asked, variables, prompting=True)
        prompted, written = (text.rpartition(QUESTION["content"])[2] for text in (prompt, before))
        self.start = prompt.partition(QUESTION["content"])[0]
        self.header = _shared_pieces(prompted, written)
        """From the end of a question to where a prompt and a finished answer part ways."""
        self.only_in_prompt = prompted[len(self.header) :]
        self.only_in_answer = written[len(self.header) :]

        followed = self._render(ANSWER, QUESTION).partition(ANSWER["content"])[2]
        self._after = after
        self._written_stop = self._stop_in(after, _shared_pieces(after, followed))
        self._next_stop = "" if self._written_stop else self._stop_after(after, followed)
        self.stop = self._written_stop or self._next_stop.lstrip() or markers.end_of_text

    def end(self, text: str, message: Message, own_stops: int) -> Ending:
        """Splits what the template writes for a message, whose own text has `own_stops`."""
        stop = self._written_stop
        # What ends every chat may be a whole turn, with a stop token that is not the answer's.
        said = text.removesuffix(self._after.partition(stop)[2] if stop else self._after)
        if stop and said.count(stop) > own_stops:
            end = len(said) - len(said.split(stop, own_stops + 1)[-1])
            return Ending(text[:end], stop, text[end:])
        if "tool_calls" in message and (ending := self._end_call(text, said, message)):
            return ending
        if (last := self._markers.last_in(said.rstrip())) in self._markers.stops:
            return Ending(said.rstrip(), last, text[len(said.rstrip()) :])
        if self._next_stop:
            return Ending(text + self._next_stop, self.stop)
        return Ending(said + self.stop, self.stop)

    def needs_content_to_stop(self, text: str, message: Message) -> bool:
        """Whether `text` lacks its stop token only because the message is a call and no more."""
        stop = self._written_stop
        if "content" in message or stop in text:
            return False
        return self._render(message | {"content": ""}).count(stop) > self._render(message).count(
            stop
        )

    def _end_call(self, text: str, said: str, message: Message) -> Ending | None:
        """A call may have a stop token of its own."""
        if self._next_stop:
            result = {"role": "tool", "content": "?"}
            if stop := self._stop_after(self._render(message), self._render(message, result)):
                return Ending(text + stop, stop.lstrip())
        if not (last := self._markers.last_in(said := said.rstrip())):
            return None
        if last not in self._call_stops:
            # A token that closes each of two calls would stop the model after the first.
            twice = self._render(message | {"tool_calls": message["tool_calls"] * 2})
            self._call_stops[last] = twice.count(last) <= self._render(message).count(last)
        return Ending(said, last, text[len(said) :]) if self._call_stops[last] else None

    def _stop_in(self, after: str, always: str) -> str:
        """`always` is the start of `after` that stays when the chat goes on."""
        markers = self._markers.pattern.findall(always)
        if known := [marker for marker in markers if marker in self._markers.stops]:
            return str(known[0])
        if markers and "".join(markers) == after.strip():
            return str(markers[-1])
        return str(next(iter(self._markers.pattern.findall(after)), ""))

    def _stop_after(self, ended: str, followed: str) -> str:
        """Some models stop by beginning the next turn, as GLM's do with <|user|>."""
        more = followed[len(ended) :] if followed.startswith(ended) else ""
        marker = self._markers.first_in(more)
        return more[: more.index(marker) + len(marker)] if marker in self._markers.stops else ""

    def _render(self, *messages: Message) -> str:
        return self._template.try_render([*self._asked, *messages], self._variables)


def _shared_pieces(first: str, second: str) -> str:
    """The start that both have, without the half of a tag: <think> and </think> share nothing."""
    pairs = zip(PIECE.findall(first), PIECE.findall(second), strict=False)
    return "".join(piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
