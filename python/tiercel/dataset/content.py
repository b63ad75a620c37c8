"""A message's content, which may come in parts: text, reasoning, calls, their results, media."""

from dataclasses import dataclass, field
from typing import Any

from tiercel.dataset.calls import calls_in
from tiercel.dataset.cells import text_of
from tiercel.dataset.columns import MEDIA
from tiercel.dataset.flags import take_flags
from tiercel.dataset.records import Broken, Unsupported

TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
REASONING_TYPES = ("reasoning", "thinking", "reasoning_text")
CALL_TYPES = ("tool_use", "tool_call", "function_call")
FILE_TYPES = ("file", "document", "inline_data", "file_data")
TEXT_KEYS = ("text", "value", "content")
PLAIN_PART_KEYS = {"type", "annotations", "cache_control", *TEXT_KEYS}


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    """Of tools, which Anthropic's format puts in the user's message."""
    is_learned: bool = True


def refuse_media(what: str) -> Unsupported:
    return Unsupported(
        f"{what}, and Tiercel trains on text alone. To train without images, audio and other "
        "media, give --drop media."
    )


def is_data(value: Any) -> bool:
    """Whether a tool's content is the JSON that it returned, rather than text or parts."""
    if not isinstance(value, list):
        return isinstance(value, dict)
    return not value or not all(isinstance(part, dict) and _is_plain_part(part) for part in value)


def content_of(value: Any, where: str, drops_media: bool) -> Content:
    if not isinstance(value, list | dict):
        return Content(text_of(value, f"the content of {where}"))
    content = Content()
    learned = set()
    for given in value if isinstance(value, list) else [value]:
        items = given.items() if isinstance(given, dict) else [("text", given)]
        part = {key.strip().lower(): item for key, item in items if item is not None}
        if medium := _medium(part):
            if not drops_media:
                raise refuse_media(f"{where} has a part that is not text ({medium[:40]})")
            continue
        learned.add(all(take_flags(part, f"a part of {where}").values()))
        _add(content, part, where)
    if len(learned) > 1:
        raise Unsupported(
            f"only some parts of {where} are to be learned, and a message is learned either in "
            "full or not at all. Give all its parts the same flag."
        )
    content.is_learned = all(learned)
    return content


def _add(content: Content, part: dict[str, Any], where: str) -> None:
    kind = str(part.get("type", "text"))
    name = f"a part of {where}"
    text = next((part[key] for key in (*TEXT_KEYS, kind) if key in part), None)
    if kind in CALL_TYPES:
        content.calls += calls_in(part.get(kind, part) if text is None else text, where)
    elif kind == "tool_result":
        answered = {"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {}
        content.results.append({"role": "tool", **answered, "content": part.get("content", "")})
    elif text is not None and kind in REASONING_TYPES:
        content.reasoning += text_of(text, name)
    elif text is not None and kind in TEXT_TYPES and _is_text_alone(part):
        content.text += text_of(text, name)
    else:
        raise Broken(
            f"the content of {where} is not text. Write it as a string, or as parts like "
            '{"type": "text", "text": "..."}.'
        )


def _is_text_alone(part: dict[str, Any]) -> bool:
    """An object without a type, such as {"title": ..., "text": ...}, would lose its other keys."""
    return "type" in part or part.keys() <= PLAIN_PART_KEYS


def _medium(part: dict[str, Any]) -> str | None:
    for name in [str(part["type"])] if "type" in part else part:
        if (plain := name.removeprefix("input_")) in FILE_TYPES or MEDIA.fullmatch(plain):
            return name
    return None


def _is_plain_part(part: dict[str, Any]) -> bool:
    kind = str(part.get("type", "text"))
    keys = {key for key, value in part.items() if value is not None}
    is_text = kind in TEXT_TYPES and keys <= PLAIN_PART_KEYS
    return (is_text and ("type" in keys or "text" in keys)) or bool(MEDIA.fullmatch(kind))
