"""The fields of a chat, a prompt with its completion, or an Alpaca record, put together."""

from dataclasses import replace
from typing import Any

from tiercel.dataset.calls import tools_in
from tiercel.dataset.cells import structured, text_of, unpacked
from tiercel.dataset.messages import EXAMPLE, Turn, add_reasoning, first_role_in, turns_of
from tiercel.dataset.records import Broken, ChatRecord, PairRecord
from tiercel.options.data import DataOptions

ONLY_IN_CHATS = ("system", "tools", "history", "reasoning")
SHORTEST_QUOTE = 20
"""Context of this many characters is not in a prompt by chance."""

Fields = dict[str, Any]


def chat_of(fields: Fields, options: DataOptions, only_last: bool) -> ChatRecord:
    turns = turns_of(structured(fields["messages"], "messages", list), options)
    return _chat(turns, _last_reply(turns) if only_last else 0, fields, options)


def completion_of(fields: Fields, options: DataOptions) -> ChatRecord | PairRecord:
    if isinstance(request := fields["prompt"], dict) and "messages" in request:  # OpenAI's.
        tools = {"tools": request["tools"]} if request.get("tools") else {}
        fields = fields | tools | {"prompt": request["messages"]}
    prompt, completion = _sides(fields, "prompt", "completion")
    before, after = (text_of(fields.get(name, ""), name) for name in ("context", "input"))
    if isinstance(prompt, str):
        before, after = (
            "" if len(text) >= SHORTEST_QUOTE and text in prompt else text
            for text in (before, after)
        )
    is_pair = isinstance(prompt, str) and isinstance(completion, str)
    extras = tuple(name for name in ONLY_IN_CHATS if name in fields)
    if is_pair and not extras:
        return PairRecord(_paragraphs(before, str(prompt), after), str(completion))
    chat = _exchange(prompt, completion, (before, after), fields, options)
    return replace(chat, beside_pair=extras) if is_pair else chat


def alpaca_of(fields: Fields, options: DataOptions) -> ChatRecord:
    instruction, output = _sides(fields, "instruction", "output")
    texts = dict.fromkeys(text_of(fields.get(name, ""), name) for name in ("input", "context"))
    around = ("", _paragraphs(*texts))
    return _exchange(instruction, output, around, fields, options, is_alpaca=True)


def _sides(fields: Fields, asking: str, answering: str) -> tuple[str | list[Any], str | list[Any]]:
    """Each as text or as messages. To a plain question, a whole dialogue in JSON is text."""
    question, answer = fields[asking], fields[answering]
    if first_role_in(question):
        question = unpacked(question, asking)
    role = first_role_in(answer)
    if role == "assistant" or (role and not isinstance(question, str)):
        answer = unpacked(answer, answering)
    return _side(question, asking), _side(answer, answering)


def _side(value: Any, name: str) -> str | list[Any]:
    if isinstance(value, dict) and value.keys() & {"role", "from"}:
        return [value]
    return value if isinstance(value, list) else text_of(value, name)


def _exchange(
    question: str | list[Any],
    answer: str | list[Any],
    around: tuple[str, str],
    fields: Fields,
    options: DataOptions,
    is_alpaca: bool = False,
) -> ChatRecord:
    def side(value: str | list[Any], role: str, name: str) -> list[Turn]:
        if isinstance(value, str):
            return [Turn({"role": role, "content": value})]
        return turns_of(value, options, name)

    asked, answered = side(question, "user", "prompt"), side(answer, "assistant", "completion")
    start = answered[: _last_reply(answered)]
    if asked and answered[: len(asked)] == asked:  # The completion repeats the prompt.
        answered = answered[len(asked) :]
    elif asked and all(turn in start for turn in asked):  # Or holds it, after a system prompt.
        asked, answered = start, answered[len(start) :]
    if any(around):
        if (last := next((turn for turn in asked[::-1] if turn.role == "user"), None)) is None:
            asked.append(last := Turn({"role": "user", "content": ""}))
        last.message["content"] = _paragraphs(around[0], last.message["content"], around[1])
    if "reasoning" in fields:
        if (first := next((turn for turn in answered if turn.role == "assistant"), None)) is None:
            raise Broken("the record has reasoning and no answer. Add the answer.")
        add_reasoning(first.message, text_of(fields["reasoning"], "reasoning"))
    opening = 1 if asked and asked[0].role == "system" else 0
    asked[opening:opening] = _history(fields, options)
    return _chat(asked + answered, 0 if is_alpaca else len(asked), fields, options, is_alpaca)


def _history(fields: Fields, options: DataOptions) -> list[Turn]:
    history = structured(fields.get("history", []), "history", list)
    if not all(isinstance(item, dict) for item in history):
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise Broken('history is not a list of pairs. Write [["question", "answer"], ...].')
        history = [
            {"role": role, "content": content}
            for pair in history
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
    return turns_of(history, options, "history")


def _chat(
    turns: list[Turn], start: int, fields: Fields, options: DataOptions, is_alpaca: bool = False
) -> ChatRecord:
    """Only the answers from `start` on are learned."""
    if not turns:
        raise Broken(f"the chat has no messages. {EXAMPLE}")
    if "label" in fields:  # It is about the last reply alone.
        start = max(start, _last_reply(turns))
    if "system" in fields:
        [system] = turns_of([{"role": "system", "content": fields["system"]}], options, "system")
        if turns[0].role != "system":
            turns, start = [system, *turns], start + 1
        elif (text := system.message["content"]) not in (own := turns[0].message["content"]):
            turns[0].message["content"] = _paragraphs(text, own)
    replies = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
    forbidden = tuple(index for index in replies if turns[index].is_forbidden)
    answers = [index for index in replies if index >= start and not turns[index].is_forbidden]
    variables = structured(fields.get("chat_template_kwargs", {}), "chat_template_kwargs", dict)
    first = turns[0].message
    listed = fields.get("tools") or first.get("tools") or first.get("functions")
    if tools := tools_in(listed or variables.get("tools") or []):
        variables = variables | {"tools": tools}
    messages = [turn.message for turn in turns]
    return ChatRecord(messages, answers, variables, is_alpaca, forbidden)


def _last_reply(turns: list[Turn]) -> int:
    """Where the turns begin that follow the user's last."""
    return max((index for index, turn in enumerate(turns, 1) if turn.role == "user"), default=0)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
