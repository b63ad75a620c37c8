"""An answer's reasoning, which records and templates each spell in several ways."""

from typing import NamedTuple, Self

from tiercel.dataset.records import Message

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Tags(NamedTuple):
    """What a model writes around its reasoning."""

    opening: str
    closing: str
    gap: str = ""
    """Between the closing tag and the answer."""

    def is_open_in(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def is_closed_in(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing)

    def around(self, reasoning: str) -> str:
        return f"{self.opening}\n{reasoning.strip()}\n{self.closing}{self.gap}"

    def without_empty(self, answer: str) -> str:
        rest = answer.lstrip().removeprefix(self.opening).lstrip()
        return rest[len(self.closing) :].lstrip("\n") if rest.startswith(self.closing) else answer

    def continue_from(self, prompt: str, answer: str) -> str:
        """The prompt has opened the reasoning, so the answer must only close it."""
        line_end = "\n" if prompt.endswith("\n") else ""
        if answer.lstrip().startswith(self.opening):
            answer = answer.lstrip()[len(self.opening) :].removeprefix(line_end)
        return answer if self.closing in answer else line_end + self.closing + self.gap + answer


THINK = Tags("<think>", "</think>", "\n\n")
KNOWN_TAGS = (THINK, Tags("[THINK]", "[/THINK]"), Tags("<|channel>thought", "<channel|>"))


def tags_of(source: str) -> Tags | None:
    """A model is taken to reason between the tags that its template mentions."""
    return next((t for t in KNOWN_TAGS if t.opening in source or t.closing in source), None)


class Said(NamedTuple):
    """A message, split into its reasoning and the rest."""

    message: Message
    answer: str
    reasoning: str = ""
    inline: str = ""
    """The start of the content, tags and all, if the reasoning stands there."""

    @property
    def fields(self) -> list[str]:
        return [name for name in REASONING_KEYS if name in self.message]

    @property
    def bare(self) -> Message:
        rest = {key: value for key, value in self.message.items() if key not in REASONING_KEYS}
        return rest | {"content": self.answer} if self.inline else rest

    @property
    def in_fields(self) -> Message:
        return self.bare | dict.fromkeys(REASONING_KEYS, self.reasoning)

    def written(self, tags: Tags) -> str:
        """As the record has it, if that is with these tags."""
        if not self.inline or tags != THINK:
            return tags.around(self.reasoning)
        return self.inline if tags.opening in self.inline else tags.opening + self.inline

    def followed_by(self, other: Self) -> Message:
        reasoning = "\n\n".join(filter(None, [self.reasoning, other.reasoning]))
        fields = dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else {}
        return self.message | fields | {"content": f"{self.answer}\n\n{other.answer}"}


def split_reasoning(message: Message) -> Said:
    content = message.get("content")
    content = content if isinstance(content, str) else ""
    if message["role"] != "assistant":
        return Said(message, content)
    if reasoning := str(message.get("reasoning_content") or "").strip():
        return Said(message, content, reasoning)
    before, closing, answer = content.partition(THINK.closing)
    # The opening tag may be missing, since many prompts end with it.
    reasoning = before.lstrip().removeprefix(THINK.opening)
    if not closing or THINK.opening in reasoning:
        return Said(message, content)
    answer = answer.lstrip("\n")
    return Said(message, answer, reasoning.strip(), content[: len(content) - len(answer)])
