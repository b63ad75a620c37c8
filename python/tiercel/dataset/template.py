"""Renders chats as `apply_chat_template` of transformers does."""

from collections.abc import Mapping
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from jinja2 import Template

from tiercel.dataset.records import Broken, Message
from tiercel.dataset.rows import MOST_RECORD_CHARS, TOO_LONG
from tiercel.dataset.sandbox import compile_template
from tiercel.dataset.template_limits import Guard
from tiercel.memory.budget import Budget

Variables = Mapping[str, Any]
# No template changes or escapes these words, so they show where it puts a message.
QUESTION = {"role": "user", "content": "7301question1037"}
ANSWER = {"role": "assistant", "content": "7301answer1037"}


class Unrendered(Broken):
    """The template raised an error."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"the chat template refuses this chat: {reason}. Change the chat, or give another "
            "--chat-template."
        )
        self.reason = reason


class ChatTemplate:
    def __init__(
        self, name: str, sources: Mapping[str, str], variables: Variables, date: str, budget: Budget
    ) -> None:
        """`variables` are the tokenizer's named tokens and the user's arguments."""
        self.source = sources["default"]
        self.all_sources = self.source + sources.get("tool_use", "")
        self.has_read_date = False
        self._guard = Guard(name, budget)
        self._plain, self._with_tools = (
            self._guard.compile(partial(compile_template, source))
            for source in (self.source, sources.get("tool_use", self.source))
        )

        def strftime_now(form: str) -> str:
            self.has_read_date = True
            return datetime.fromisoformat(date).strftime(form)

        self._variables = {"tools": None, "documents": None, "strftime_now": strftime_now}
        self._variables = {**self._plain.globals, **self._variables, **variables}

    def render(self, messages: list[Message], variables: Variables, prompting: bool = False) -> str:
        if self._takes_only_lists:
            messages = list(map(_with_listed_content, messages))
        return self._render(messages, variables, prompting)

    def try_render(
        self, messages: list[Message], variables: Variables, prompting: bool = False
    ) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(messages, variables, prompting)
        except Broken:
            return ""

    @cached_property
    def _takes_only_lists(self) -> bool:
        """As the templates of models that also see images do."""

        def is_written(question: Message) -> bool:
            try:
                return QUESTION["content"] in self._render([question], {}, True)
            except Broken:
                return False

        return not is_written(QUESTION) and is_written(_with_listed_content(QUESTION))

    def _render(self, messages: list[Message], variables: Variables, prompting: bool) -> str:
        given = {**self._variables, **variables}
        given |= {"messages": messages, "add_generation_prompt": prompting}
        template = self._with_tools if given["tools"] else self._plain
        text = self._guard.render(partial(_text_of, template, given), given)
        if len(text) > MOST_RECORD_CHARS:
            raise Broken(f"with the chat template, {TOO_LONG}")
        return text


def _text_of(template: Template, given: dict[str, Any]) -> str:
    """Unlike `Template.render`, it spends no time on tracebacks and on copies of the globals."""
    try:
        return "".join(template.root_render_func(template.new_context(given, shared=True)))
    except (MemoryError, RecursionError):
        raise
    except Exception as error:  # A template can fail in any way that Python can.
        raise Unrendered(str(error)[:300].rstrip(".")) from None


def _with_listed_content(message: Message) -> Message:
    if not isinstance(content := message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": content}]}
