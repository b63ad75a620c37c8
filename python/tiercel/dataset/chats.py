"""From a chat to its examples, or to the name of the part that its template would lose."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import takewhile

from tiercel.dataset.answers import Answers, Turn
from tiercel.dataset.examples import Boundaries, Examples
from tiercel.dataset.habits import Habits, Markers
from tiercel.dataset.parts import (
    NO_MESSAGE,
    Lost,
    Part,
    StandIns,
    unread_keys,
    without,
    without_part,
)
from tiercel.dataset.reasoning import THINK, split_reasoning
from tiercel.dataset.records import Broken, ChatRecord, Message, Unsupported, shared_length
from tiercel.dataset.spelling import spellings
from tiercel.dataset.template import ANSWER, ChatTemplate, Unrendered

SHORTEST_PLAIN_HEADER = 5


@dataclass
class Lesson:
    """What a chat comes to."""

    examples: Examples
    stops: list[str] = field(default_factory=list)
    """The token that ends each answer."""
    dropped: set[str] = field(default_factory=set)
    unread_keys: list[str] = field(default_factory=list)


class Chats:
    def __init__(
        self,
        template: ChatTemplate,
        markers: Markers,
        boundaries: Boundaries,
        train_on: str | None = None,
        droppable: Collection[str] = (),
    ) -> None:
        self.template = template
        self.markers = markers
        self.habits = Habits(template, markers, [], {})
        self._answers = Answers(template, markers)
        self._boundaries = boundaries
        self._train_on = train_on
        self._droppable = droppable

    def is_rendered(self, prompt: str) -> bool:
        """Whether a prompt has been through the template already."""
        header = (self.habits.header + self.habits.only_in_prompt).strip()
        if self.markers.pattern.search(self.habits.header):
            return self.habits.header.strip() in prompt or self._starts_as_chat(prompt)
        is_telling = len(header) >= SHORTEST_PLAIN_HEADER
        return (is_telling and prompt.rstrip().endswith(header)) or self._starts_as_chat(prompt)

    def _starts_as_chat(self, prompt: str) -> bool:
        first = self.markers.first_in(prompt)
        return bool(first) and first in self.habits.start

    def lesson(self, chat: ChatRecord) -> Lesson:
        chat = self._with_chosen_answers(chat)
        dropped: set[str] = set()
        while True:
            try:
                lesson = self._in_any_spelling(chat)
            except Lost as lost:
                if lost.part.kind == "text" and lost.is_of_this_text:
                    raise Broken(lost.describe(chat.messages)) from None
                rest = without_part(chat, lost.part) if lost.part.kind in self._droppable else chat
                if rest == chat:
                    raise Unsupported(lost.describe(chat.messages)) from None
                chat = rest
                dropped.add(lost.part.kind)
            else:
                lesson.dropped |= dropped
                texts = [text for text, _, _ in lesson.examples]
                lesson.unread_keys += unread_keys(chat.messages, texts, self.template.all_sources)
                return lesson

    def _with_chosen_answers(self, chat: ChatRecord) -> ChatRecord:
        if self._train_on == "last":
            return replace(chat, answers=chat.answers[-1:])
        if self._train_on != "all":
            return chat
        if chat.forbidden:
            raise Unsupported(
                "--train-on all would learn an answer that the record forbids. Leave the option "
                "out, or remove that answer."
            )
        every = [index for index, each in enumerate(chat.messages) if each["role"] == "assistant"]
        return replace(chat, answers=every)

    def _in_any_spelling(self, chat: ChatRecord) -> Lesson:
        faults: list[tuple[tuple[int, int], Lost | Unrendered]] = []
        for messages in spellings(chat.messages):
            lesson = Lesson(Examples(self._boundaries))
            try:
                self._fill(lesson, replace(chat, messages=list(messages)))
            except Lost as lost:
                faults.append(((len(lesson.stops), 1 + (lost.part.kind != "tools")), lost))
            except Unrendered as error:
                faults.append(((len(lesson.stops), 0), error))
            else:
                return lesson
        # The spelling that got furthest is the template's own, and its fault the real one.
        _, fault = max(faults, key=lambda each: each[0])
        raise self._blame(chat, fault) if isinstance(fault, Unrendered) else fault

    def _fill(self, lesson: Lesson, chat: ChatRecord) -> None:
        first_new = 0
        for index in chat.answers:
            context, message = chat.messages[:index], chat.messages[index]
            turn = Turn(self.template, context, message, chat.variables, first_new)
            chat.messages[index] = self._add_answer(lesson, turn)
            first_new = index + 1
        if first_new < len(chat.messages) or not chat.messages:
            self._add_unanswered(lesson.examples, chat, first_new)

    def _add_answer(self, lesson: Lesson, turn: Turn) -> Message:
        """Returns the answer as later prompts are to have it."""
        self._answers.check_prompt(turn)
        try:
            ending = self._answers.write(turn)
        except Lost as lost:
            if lost.part.kind != "reasoning" or "reasoning" not in self._droppable:
                raise
            lesson.dropped.add("reasoning")
            turn = self._answers.without_reasoning(turn)
            ending = self._answers.write(turn)
        _check_complete(turn)
        if not ending.stop:
            raise Unsupported(
                "neither the chat template nor the tokenizer has a token to end an answer, so the "
                "model would not learn to stop. Set eos_token in tokenizer_config.json."
            )
        learned_from = self._start_of_news(lesson.examples, turn, turn.prompt, prompting=True)
        lesson.examples.add(turn.prompt, ending.answer, ending.trailer, learned_from)
        lesson.stops.append(ending.stop)
        return turn.message

    def _add_unanswered(self, examples: Examples, chat: ChatRecord, first: int) -> None:
        """What follows the last answer bears on no target, unless all tokens are targets."""
        turn = Turn(self.template, chat.messages, ANSWER, chat.variables, first)
        if self._train_on == "all":
            self._answers.check_prompt(turn)
            text = self.template.render(chat.messages, chat.variables)
            self._answers.require(turn.context_parts(), text)
            examples.add(text, "", "", self._start_of_news(examples, turn, text, prompting=False))
            return
        text = self.template.try_render(chat.messages, chat.variables)
        if not examples or examples.is_continued_by(text):
            examples.add(text, "", "")

    def _start_of_news(
        self, examples: Examples, turn: Turn, text: str, prompting: bool
    ) -> int | None:
        """Under --train-on all, where a new example's text stops repeating the earlier ones."""
        if self._train_on != "all":
            return None
        if not examples or examples.is_continued_by(text):
            return 0
        old, new = turn.context[: turn.first_new], turn.context[turn.first_new :]
        other = [*old, *map(StandIns().message, new)]
        return shared_length(text, self.template.try_render(other, turn.variables, prompting))

    def _blame(self, chat: ChatRecord, error: Unrendered) -> Exception:
        """Finds the kind of part that the template raises its error for, if there is one."""

        def renders(some: ChatRecord) -> bool:
            ways = spellings(some.messages)
            return any(self.template.try_render(messages, some.variables) for messages in ways)

        kinds = ("reasoning", "system", "tools")
        for count in range(1, len(kinds) + 1):
            rest = reduce(without, kinds[: count - 1], chat)
            if not renders(rest) and renders(without(rest, kinds[count - 1])):
                part = _last_suspect(rest, kinds[count - 1])
                return Lost(part, "refuses", f" ({error.reason})")
        return error


def _check_complete(turn: Turn) -> None:
    """An empty cell, or an answer that was cut off as it was written, is no lesson."""
    name = f"answer {1 + sum(message['role'] == 'assistant' for message in turn.context)}"
    said = split_reasoning(turn.message)
    if not said.answer.strip() and "tool_calls" not in turn.message:
        raise Broken(
            f"{name} is empty{' after its reasoning' if said.reasoning else ''}, which would teach "
            "the model to say nothing. Fill it in, or remove it."
        )
    if said.answer.lstrip().startswith(f"{THINK.opening}\n") and THINK.closing not in said.answer:
        raise Broken(
            f"{name} never closes its {THINK.opening}, which would teach the model to stop in the "
            "middle of its reasoning. Complete it, or remove it."
        )
    since = takewhile(lambda message: message["role"] != "assistant", reversed(turn.context))
    asked = [message for message in since if message["role"] != "system"]
    if asked and all(each["role"] == "user" and not each["content"].strip() for each in asked):
        raise Broken(
            f"the question before {name} is empty, which would teach the model to say this "
            "unasked. Fill it in, or remove it."
        )


def _last_suspect(chat: ChatRecord, kind: str) -> Part:
    """The last, since a system prompt is more often refused in the middle than at the start."""
    if kind == "reasoning":
        return Part(kind, NO_MESSAGE, "the reasoning in this chat")
    indices = [
        index
        for index, message in enumerate(chat.messages)
        if (message["role"] == "system") == (kind == "system")
        and (message["role"] in ("system", "tool") or "tool_calls" in message)
    ]
    if not indices:
        return Part(kind, NO_MESSAGE, "the definitions of tools")
    return Part(kind, indices[-1], "{}" if kind == "system" else "the tool calls and results")
