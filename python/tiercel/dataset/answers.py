"""One answer of a chat: the generation prompt, and the text that the model is to write after it.

That text is what the template adds for the answer when it is the chat's last message. Templates
may write what precedes an answer otherwise than they prompt for it: they move the system prompt,
or open the reasoning only in the prompt. Then the answer is cut out and put after the prompt.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

from tiercel.dataset.habits import Ending, Habits, Markers
from tiercel.dataset.parts import (
    Lost,
    Part,
    StandIns,
    holds,
    message_parts,
    shape_of,
    variable_parts,
)
from tiercel.dataset.reasoning import THINK, Said, split_reasoning, tags_of
from tiercel.dataset.records import Broken, Message, shared_length
from tiercel.dataset.spelling import has_garbled_arguments
from tiercel.dataset.template import ANSWER, ChatTemplate, Unrendered, Variables

MOST_REMEMBERED = 4096
THINKING_SWITCHES = ("enable_thinking", "thinking")

Result = TypeVar("Result")
Way = Callable[[Said], tuple[Message, bool]]
"""Gives the message to render, and whether its reasoning is to be put in by hand."""


def _as_given(said: Said) -> tuple[Message, bool]:
    return said.message, False


def _in_fields(said: Said) -> tuple[Message, bool]:
    return said.in_fields, False


def _in_content(said: Said) -> tuple[Message, bool]:
    return said.bare | {"content": said.written(THINK) + said.answer}, False


def _by_hand(said: Said) -> tuple[Message, bool]:
    return said.bare, True


@dataclass(frozen=True)
class Turn:
    template: ChatTemplate
    context: list[Message]
    message: Message
    variables: Variables
    first_new: int
    """The messages of the context before this one were checked with an earlier answer."""

    @cached_property
    def prompt(self) -> str:
        if self.context:
            return self.template.render(self.context, self.variables, prompting=True)
        # No template prompts for a first message, so all that it writes before one stands in.
        start = self.template.render([ANSWER], self.variables).partition(ANSWER["content"])[0]
        return start[: shared_length(start, self.template.render([self.message], self.variables))]

    @cached_property
    def opening(self) -> list[Message]:
        return [message for message in self.context[:1] if message["role"] == "system"]

    @cached_property
    def checked(self) -> list[int]:
        """The system prompt bears on every answer, so it must be in every prompt."""
        new = list(range(self.first_new, len(self.context)))
        return [0, *new] if self.opening and self.first_new else new

    @cached_property
    def setting(self) -> tuple[object, ...]:
        others = {name: value for name, value in self.variables.items() if name != "tools"}
        return bool(self.opening), bool(self.variables.get("tools")), repr(others)

    @cached_property
    def shape(self) -> tuple[object, ...]:
        """Turns of one shape differ only in their words, and in what was checked earlier."""
        messages = [*(self.context[index] for index in self.checked), self.message]
        return self.setting, self.first_new > 0, *map(shape_of, messages)

    @cached_property
    def with_stand_ins(self) -> "Turn":
        stand_ins, context = StandIns(), list(self.context)
        for index in self.checked:
            context[index] = stand_ins.message(context[index])
        message, variables = stand_ins.message(self.message), stand_ins.variables(self.variables)
        return Turn(self.template, context, message, variables, self.first_new)

    def context_parts(self) -> Iterator[Part]:
        for index in self.checked:
            yield from message_parts(self.context[index], index)
        yield from variable_parts(self.variables)


class Answers:
    def __init__(self, template: ChatTemplate, markers: Markers) -> None:
        self._template = template
        self._markers = markers
        self._tags = tags_of(template.all_sources)
        self._ways: list[Way] = [_as_given, _in_fields]
        self._ways += [_in_content] if self._tags == THINK else []
        self._ways += [_by_hand] if self._tags else []
        self._habits: dict[object, Habits] = {}
        self._has_place: dict[object, bool] = {}

    def habits(self, turn: Turn) -> Habits:
        if turn.setting not in self._habits:
            if len(self._habits) > MOST_REMEMBERED:
                self._habits.clear()
            opening = [{"role": "system", "content": "?"} for _ in turn.opening]
            self._habits[turn.setting] = Habits(
                self._template, self._markers, opening, turn.variables
            )
        return self._habits[turn.setting]

    def check_prompt(self, turn: Turn) -> None:
        """Raises Lost unless the prompt has every part that the answer is a reply to."""
        self._with_stand_ins_first(turn, None, self._check_prompt)

    def write(self, turn: Turn) -> Ending:
        """Raises Lost unless that has every part of the answer."""
        if not split_reasoning(turn.message).reasoning:
            return self._write_in(_as_given, turn)
        if ending := self._with_reasoning(turn):
            return ending
        self._write_in(_as_given, self.without_reasoning(turn))  # A graver loss is named first.
        hint = "".join(
            f". It keeps reasoning with --template-arg {name}=true" for name in self._switches(turn)
        )
        raise Lost(Part("reasoning", len(turn.context), "the reasoning of {}"), hint=hint)

    def without_reasoning(self, turn: Turn) -> Turn:
        bare = split_reasoning(turn.message).bare
        return Turn(self._template, turn.context, bare, turn.variables, turn.first_new)

    def require(self, parts: Iterable[Part], text: str) -> None:
        for part in parts:
            if not holds(text, part.text, self._template.all_sources):
                raise Lost(part)

    def _with_reasoning(self, turn: Turn) -> Ending | None:
        for way in self._ways:
            if self._has_place.get((turn.shape, way), True):
                with suppress(Lost, Unrendered):
                    return self._write_in(way, turn)
        return None

    def _switches(self, turn: Turn) -> Iterator[str]:
        for name in THINKING_SWITCHES:
            if name in self._template.all_sources and name not in turn.variables:
                variables = {**turn.variables, name: True}
                switched = Turn(self._template, turn.context, turn.message, variables, 0)
                if self._with_reasoning(switched):
                    yield name
                    return

    def _write_in(self, way: Way, turn: Turn) -> Ending:
        return self._with_stand_ins_first(turn, way, partial(self._write, way))

    def _with_stand_ins_first(
        self, turn: Turn, way: Way | None, attempt: Callable[[Turn], Result]
    ) -> Result:
        """Stand-ins show whether the template has a place for each part, once for each shape."""
        if not self._has_place.get(key := (turn.shape, way)):
            if len(self._has_place) > MOST_REMEMBERED:
                self._has_place.clear()
            with suppress(Broken):  # The real words then say what is wrong.
                try:
                    attempt(turn.with_stand_ins)
                except Lost:
                    self._has_place[key] = False
                    raise
                self._has_place[key] = True
        try:
            return attempt(turn)
        except Lost as lost:
            lost.is_of_this_text = True
            raise

    def _check_prompt(self, turn: Turn) -> None:
        self.require(turn.context_parts(), turn.prompt)
        for index in turn.checked:
            _check_arguments(turn.context[index], index, turn.prompt)

    def _write(self, way: Way, turn: Turn) -> Ending:
        said, index, habits = split_reasoning(turn.message), len(turn.context), self.habits(turn)
        reasoning = Part("reasoning", index, "the reasoning of {}", said.reasoning)
        message, is_by_hand = way(said)
        closed = self._template.render([*turn.context, message], turn.variables)
        is_open = self._tags is not None and self._tags.is_open_in(turn.prompt)
        if closed.startswith(turn.prompt):
            text, is_past_reasoning = closed[len(turn.prompt) :], False
        else:
            extra = habits.only_in_prompt
            has_other_start = bool(extra) and turn.prompt.endswith(extra) and not is_open
            text = self._cut_out(turn, closed, "" if has_other_start else habits.only_in_answer)
            is_past_reasoning = has_other_start and bool(extra.strip())
        if tags := self._tags:
            is_past_reasoning = is_past_reasoning or tags.is_closed_in(turn.prompt)
            text = said.written(tags) + tags.without_empty(text) if is_by_hand else text
            text = tags.continue_from(turn.prompt, text) if is_open else text
        if said.reasoning and is_past_reasoning:
            raise Lost(reasoning)

        if habits.needs_content_to_stop(text, message):
            raise Lost(Part("tools", index, "the stop token of {}"))
        parts = [*message_parts(turn.message, index), reasoning]
        ending = habits.end(text, message, sum(part.text.count(habits.stop) for part in parts))
        self.require(parts, ending.answer)
        _check_arguments(message, index, ending.answer)
        return ending

    def _cut_out(self, turn: Turn, closed: str, own_start: str) -> str:
        """From where a plain answer in its place would begin, which is with `own_start`."""
        other = self._template.render([*turn.context, ANSWER], turn.variables)
        before, found, _ = other.partition(ANSWER["content"])
        if not found:
            raise Lost(Part("text", len(turn.context), "{}"))
        for start in (
            before.removesuffix(own_start),
            before.removesuffix(self.habits(turn).only_in_answer),
        ):
            if closed.startswith(start):
                return closed[len(start) :]
        kind = "tools" if "tool_calls" in turn.message else "text"
        raise Lost(Part(kind, len(turn.context), "{}"), "has no prompt that leads to")


def _check_arguments(message: Message, index: int, text: str) -> None:
    if has_garbled_arguments(message, text):
        part = Part("tools", index, "the arguments of a tool call of {}")
        raise Lost(part, "garbles", ". They must be a JSON object")
