"""The ways to hand a template the same tool calls and results, since each takes only some."""

import json
from collections.abc import Callable, Iterator
from itertools import product

from tiercel.dataset.records import Message

Respell = Callable[[Message], Message]


def spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """Each one once, and the record's own first."""
    yield messages
    tried = [messages]
    ways = product(
        [_as_given, _result_as_text],
        [_as_given, _silence_as(""), _silence_as(None)],
        [_as_given, _arguments_as(_decoded), _arguments_as(_encoded)],
    )
    for result, silence, arguments in ways:
        spelled = [result(silence(arguments(message))) for message in messages]
        if spelled not in tried:
            tried.append(spelled)
            yield spelled


def has_garbled_arguments(message: Message, rendered: str) -> bool:
    """A string was quoted a second time, or an object was printed as Python writes it."""
    for call in message.get("tool_calls", ()):
        given = call["function"].get("arguments")
        if isinstance(given, str) and given.strip():
            forms = [json.dumps(given, ensure_ascii=False), json.dumps(given)]
        else:
            forms = [str(given)] if isinstance(given, dict) and given else []
        if any(form in rendered for form in forms):
            return True
    return False


def _as_given(message: Message) -> Message:
    return message


def _result_as_text(message: Message) -> Message:
    is_result = message["role"] == "tool"
    return message | {"content": _encoded(message.get("content"))} if is_result else message


def _silence_as(content: str | None) -> Respell:
    def respell(message: Message) -> Message:
        is_silent = "tool_calls" in message and not (message.get("content") or "").strip()
        return message | {"content": content} if is_silent else message

    return respell


def _arguments_as(convert: Callable[[object], object]) -> Respell:
    def respell(message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        calls = []
        for call in message["tool_calls"]:
            arguments = convert(call["function"].get("arguments") or {})
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        return message | {"tool_calls": calls}

    return respell


def _decoded(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _encoded(value: object) -> object:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
