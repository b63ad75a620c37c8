"""The parts of a chat, each of which must reach the tokens, and how to look for one in a text."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from tiercel.dataset.cells import has_value
from tiercel.dataset.reasoning import REASONING_KEYS, split_reasoning
from tiercel.dataset.records import ChatRecord, Message
from tiercel.dataset.template import Variables

KINDS = {"system": "system", "tool": "tools", "user": "text", "assistant": "text"}
NAMES = {
    "system": "system prompt",
    "tool": "tool result",
    "user": "user message",
    "assistant": "answer",
}
CHECKED_KEYS = {"role", "content", "tool_calls", "tools", "functions", *REASONING_KEYS}
LINKS_TO_A_CALL = {"name", "tool_call_id"}
NO_MESSAGE = -1
NOT_LETTERS = re.compile(r"\W+")
MARKUP = re.compile(r"<[^<>\s]+>|/\w+")


class Part(NamedTuple):
    kind: str
    """As --drop calls it, or else `text`."""
    message: int
    name: str
    """With {} for the name of its message."""
    text: str = ""


class Lost(Exception):
    """The template leaves a part out, changes it, or raises an error for it."""

    def __init__(self, part: Part, how: str = "leaves out", hint: str = "") -> None:
        self.part = part
        self.how = how
        self.hint = hint
        self.is_of_this_text = False
        """Whether other words in the same place would have been kept."""

    def describe(self, messages: list[Message]) -> str:
        name = self.part.name
        if self.part.message != NO_MESSAGE:
            role = messages[self.part.message]["role"]
            number = sum(each["role"] == role for each in messages[: self.part.message + 1])
            is_the_one = (role, number) == ("system", 1)
            name = name.format("the system prompt" if is_the_one else f"{NAMES[role]} {number}")
        remedy = "Give a --chat-template that keeps it"
        if self.part.kind != "text":
            remedy += f", or train without it: --drop {self.part.kind}"
        elif self.is_of_this_text:
            remedy = "Remove the template's own markup from it, or give another --chat-template"
        return f"the chat template {self.how} {name}{self.hint}. {remedy}."


def message_parts(message: Message, index: int) -> Iterator[Part]:
    """Without reasoning, which only the answer that is being written must have."""
    role, content = message["role"], message.get("content")
    if role == "assistant" and content:
        content = split_reasoning(message).answer
    for text in _texts(content):
        if "tool_calls" in message:
            yield Part("tools", index, "the text beside a tool call in {}", text)
        else:
            yield Part(KINDS[role], index, "{}", text)
    for call in message.get("tool_calls", ()):
        function = call["function"]
        yield Part("tools", index, "a tool call of {}", str(function.get("name", "")))
        for text in _texts(function.get("arguments")):
            yield Part("tools", index, "the arguments of a tool call of {}", text)


def variable_parts(variables: Variables) -> Iterator[Part]:
    for number, tool in enumerate(variables.get("tools") or (), 1):
        function = tool.get("function") or tool
        parameters = function.get("parameters")
        properties = parameters.get("properties") if isinstance(parameters, dict) else None
        name = f"the definition of tool {number}"
        names = list(properties) if isinstance(properties, dict) else []
        for text in _texts([function.get("name"), function.get("description"), names]):
            yield Part("tools", NO_MESSAGE, name, text)
    for text in _texts(variables.get("documents"), with_keys=False):
        yield Part("text", NO_MESSAGE, "the record's `documents`", text)


def unread_keys(messages: list[Message], rendered: list[str], source: str) -> Iterator[str]:
    """The other keys of messages, such as a speaker's name, that the template did not write."""
    for message in messages:
        for key, value in message.items():
            if key in CHECKED_KEYS or (message["role"] == "tool" and key in LINKS_TO_A_CALL):
                continue
            is_written = key in source and (
                not isinstance(value, str) or any(value.strip() in text for text in rendered)
            )
            if has_value(value) and not is_written:
                yield key


def _texts(value: object, with_keys: bool = True) -> Iterator[str]:
    """Of a JSON value. Templates spell true and null in their own ways."""
    if isinstance(value, dict):
        value = [*(value if with_keys else ()), *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item, with_keys)
    elif type(value) in (str, int, float) and (text := str(value).strip()):
        yield text


def holds(rendered: str, text: str, source: str) -> bool:
    """A template may escape text, change its spacing, and consume markup that its `source` names.

    SmolLM3's takes /no_think out of the system prompt, for example.
    """
    if text in rendered or any(form in rendered for form in _escaped(text)):
        return True
    letters = _letters(rendered)
    pieces = MARKUP.sub(lambda found: "\0" if found[0] in source else found[0], text).split("\0")
    return all(
        any(_letters(form) in letters for form in (piece, *_escaped(piece))) for piece in pieces
    )


def _escaped(text: str) -> tuple[str, ...]:
    return json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1], repr(text)[1:-1]


def _letters(text: str) -> str:
    return NOT_LETTERS.sub("", text).casefold()


class StandIns:
    """Replaces texts by words that occur nowhere else.

    A text such as "4" may be found in a rendering that has left it out. Such a word may not.
    """

    def __init__(self) -> None:
        self._numbers = count()

    def message(self, message: Message) -> Message:
        said = split_reasoning(message)
        content = self._like(said.answer if said.inline else message.get("content"))
        changed = {"content": content} if "content" in message else {}
        if said.inline and said.reasoning:
            changed["content"] = f"<think>{self._word()}</think>{content}"
        elif said.reasoning:
            changed |= dict.fromkeys(said.fields, self._word())
        if "tool_calls" in message:
            changed["tool_calls"] = [self._function(call) for call in message["tool_calls"]]
        return message | changed

    def variables(self, variables: Variables) -> Variables:
        tools = variables.get("tools")
        return {**variables, "tools": list(map(self._function, tools))} if tools else variables

    def _function(self, wrapper: dict[str, Any]) -> dict[str, Any]:
        if not (function := wrapper.get("function")):
            return wrapper
        names = function.keys() & {"name", "description", "arguments"}
        return wrapper | {"function": function | {n: self._like(function[n]) for n in names}}

    def _like(self, value: object) -> object:
        if isinstance(value, dict) and value:
            return {self._word(): self._word()}
        if isinstance(value, str) and value.strip():
            return self._word()
        return value

    def _word(self) -> str:
        return f"7301part{next(self._numbers)}x1037"


def shape_of(message: Message) -> tuple[object, ...]:
    """All that sets the stand-ins of two messages apart."""
    content, said = message.get("content"), split_reasoning(message)
    arguments = [call["function"].get("arguments") for call in message.get("tool_calls", ())]
    return (
        message["role"],
        *message,
        *((type(value), bool(value)) for value in (content, *arguments)),
        *(bool(text.strip()) for text in (said.reasoning, said.inline, said.answer)),
    )


def without(chat: ChatRecord, kind: str) -> ChatRecord:
    """Without any part of a kind."""
    if kind == "reasoning":
        return replace(chat, messages=[split_reasoning(each).bare for each in chat.messages])
    if kind == "system":
        return _only(chat, [m if m["role"] != "system" else None for m in chat.messages])
    return _without_definitions(_without_calls(chat))


def without_part(chat: ChatRecord, part: Part) -> ChatRecord:
    """Without a part, and those of its kind that make no sense without it."""
    if part.kind == "tools":
        is_definition = part.message == NO_MESSAGE
        return _without_definitions(chat) if is_definition else _without_calls(chat)
    if part.kind == "system":
        kept = [
            message if message["role"] != "system" or (index == 0) != (part.message == 0) else None
            for index, message in enumerate(chat.messages)
        ]
        return _only(chat, kept)
    return without(chat, part.kind)


def _without_definitions(chat: ChatRecord) -> ChatRecord:
    return replace(chat, variables={k: v for k, v in chat.variables.items() if k != "tools"})


def _without_calls(chat: ChatRecord) -> ChatRecord:
    """What the assistant says before a call and after its result becomes one answer."""
    learned = set(chat.answers)
    kept: list[Message | None] = []
    last = -1
    for index, message in enumerate(chat.messages):
        said = split_reasoning(message)
        if message["role"] == "tool" or ("tool_calls" in message and not said.answer.strip()):
            kept.append(None)
            continue
        earlier: Message = (kept[last] or {}) if 0 <= last < index - 1 else {}
        are_answers = earlier.get("role") == message["role"] == "assistant"
        if are_answers and (last in learned) == (index in learned):
            earlier.update(split_reasoning(earlier).followed_by(said))
            kept.append(None)
        else:
            kept.append({key: value for key, value in message.items() if key != "tool_calls"})
            last = index
    return _only(chat, kept)


def _only(chat: ChatRecord, kept: list[Message | None]) -> ChatRecord:
    learned = set(chat.answers)
    left = [(message, index in learned) for index, message in enumerate(kept) if message]
    answers = [index for index, (_, is_learned) in enumerate(left) if is_learned]
    return replace(chat, messages=[message for message, _ in left], answers=answers)
