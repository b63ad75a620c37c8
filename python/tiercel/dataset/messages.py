"""Messages in the spellings of OpenAI, ShareGPT and others, as chat templates take them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tiercel.dataset.calls import calls_in
from tiercel.dataset.cells import has_value, structured, text_of
from tiercel.dataset.columns import MEDIA
from tiercel.dataset.content import Content, content_of, is_data, refuse_media
from tiercel.dataset.flags import SWITCHES, take_flags
from tiercel.dataset.reasoning import REASONING_KEYS
from tiercel.dataset.records import Broken, Message, Unsupported
from tiercel.options.data import DataOptions
from tiercel.options.values import keyword

MOST_MESSAGES = 2000
EXAMPLE = 'Write each like {"role": "user", "content": "..."}.'
KEYS = {"from": "role", "value": "content"}
CALLERS = ("function_call", "tool_call", "tool_calls")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", *CALLERS), "assistant"),
    **dict.fromkeys(("tool", "ipython", "observation", "function"), "tool"),
    **dict.fromkeys(("function_response", "tool_response", "tool_result"), "tool"),
}
OPENS_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value)["']\s*:""")
NAMES_A_ROLE = re.compile(rf"""["'](?:role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.I)


@dataclass
class Turn:
    message: Message
    is_forbidden: bool = False

    @property
    def role(self) -> str:
        return str(self.message["role"])


def first_role_in(cell: Any) -> str | None:
    """If the cell is text that spells out messages."""
    if isinstance(cell, str) and OPENS_MESSAGES.match(cell) and (role := NAMES_A_ROLE.search(cell)):
        return ROLES[role[1].lower()]
    return None


def turns_of(given: list[Any], options: DataOptions, name: str = "") -> list[Turn]:
    """`name` is that of the field, where a record has several with messages."""
    if len(given) > MOST_MESSAGES:
        raise Broken(f"the chat has over {MOST_MESSAGES:,} messages. Split it.")
    turns: list[Turn] = []
    for number, item in enumerate(given, 1):
        where = f"message {number}" + (f" of the {name}" if name else "")
        message = _with_plain_keys(item, where)
        continues = _speaker(message, where) in CALLERS and turns and turns[-1].role == "assistant"
        for turn in _turns(message, where, options):
            if continues and turn.is_forbidden == turns[-1].is_forbidden and _only_calls(turn):
                turns[-1].message.setdefault("tool_calls", []).extend(turn.message["tool_calls"])
            else:
                turns.append(turn)
    return turns


def add_reasoning(message: Message, reasoning: str) -> None:
    """Under both of the names that templates have for it."""
    if reasoning and reasoning != (held := message.get("reasoning_content", "")):
        whole = f"{held}\n\n{reasoning}" if held else reasoning
        message["reasoning_content"] = message["thinking"] = whole


def _with_plain_keys(item: Any, where: str) -> Message:
    if isinstance(item, str) and item.lstrip().startswith("{"):
        item = structured(item, where, dict)
    if not isinstance(item, dict):
        raise Broken(f"{where} is not an object. {EXAMPLE}")
    message: Message = {}
    for key, value in item.items():
        name = KEYS.get(name := key.strip().lower(), name)
        if value is None or value != value:
            continue
        if message.setdefault(name, value) != value and name != "role":
            raise Broken(f"{where} gives its {name} twice, once as {key[:40]!r}. Remove one.")
    return message


def _speaker(message: Message, where: str) -> str:
    if "role" not in message:
        raise Broken(f"{where} has no role. {EXAMPLE}")
    if (speaker := keyword(message["role"])) not in ROLES:
        raise Broken(f"{where} has the role {speaker[:40]!r}. Use system, user, assistant or tool.")
    return speaker


def _turns(message: Message, where: str, options: DataOptions) -> Iterator[Turn]:
    """One, unless the message holds the results of tools."""
    speaker = _speaker(message, where)
    role = message["role"] = ROLES[speaker]
    drops_media = "media" in (options.drop or ())
    for key in [key for key in message if MEDIA.fullmatch(key)]:
        if has_value(message.pop(key)) and not drops_media:
            raise refuse_media(f"{where} has {key}")
    flags = take_flags(message, where)
    if role != "assistant" and options.train_on is None:
        _refuse_other_targets(flags, role, where)
    if "content" not in message and "refusal" in message:
        message["content"] = message.pop("refusal")

    calls = [message.pop(key) for key in CALLERS if key in message]
    if speaker in CALLERS and not any(calls) and "content" in message:
        calls, message["content"] = [message["content"]], ""
    content = Content()
    if "content" in message and not (role == "tool" and is_data(message["content"])):
        content = content_of(message["content"], where, drops_media)
        message["content"] = content.text
    if found := content.calls + [call for c in calls if c for call in calls_in(c, where)]:
        message["tool_calls"] = found
    thoughts = [text_of(message.pop(k), f"{k} of {where}") for k in REASONING_KEYS if k in message]
    for reasoning in dict.fromkeys([*thoughts, content.reasoning]):
        add_reasoning(message, reasoning)
    if "content" not in message and not found:
        raise Broken(f"{where} has no content. {EXAMPLE}")

    for result in content.results:
        yield from _turns(result, where, options)
    if not content.results or content.text or content.reasoning or found:
        is_learned = content.is_learned and all(flags.values())
        yield Turn(message, role == "assistant" and not is_learned)


def _refuse_other_targets(flags: dict[str, bool], role: str, where: str) -> None:
    """A weight of 1 asks for nothing: it is what writers give to every message."""
    if name := next((name for name in SWITCHES if flags.get(name)), None):
        raise Unsupported(
            f"{where} is the {role}'s, and its {name} flag asks for it to be learned. Give "
            "--train-on all to learn every turn, or --train-on assistant for the answers alone."
        )


def _only_calls(turn: Turn) -> bool:
    return {key for key, value in turn.message.items() if value} == {"role", "tool_calls"}
