"""Tells the kind of a record from its keys, and keeps account of the keys that are not read."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from tiercel.dataset.records import Broken

KEYS_SHOWN = 10
MOST_UNREAD = 100
CHAT_EXTRAS = ("system", "tools", "chat_template_kwargs", "label", "weight")
EXCHANGE_EXTRAS = ("context", "input", "history", "reasoning", *CHAT_EXTRAS)
MASKS = ("labels", "attention_mask", "completion_mask", "assistant_masks", "loss_mask")
# The fields that each kind needs, and those that it may have. The first kind that fits is taken.
KINDS = {
    "ids": (("input_ids",), MASKS),
    "preference": (("chosen", "rejected"), ("question",)),
    "chat": (("messages",), ("reply", *CHAT_EXTRAS)),
    "completion": (("prompt", "completion"), EXCHANGE_EXTRAS),
    "alpaca": (("instruction", "output"), EXCHANGE_EXTRAS),
    "text": (("text",), ()),
}
CHAT_NAMES = ("conversations", "conversation")
WEIGHT_COLUMNS = ("weight", "loss_weight", "sample_weight")
INVERTED = ("masked", "skip_loss", "no_loss", "ignore_loss")
"""The flags that are on for what is not to be learned."""
ALSO_CALLED = {
    "messages": CHAT_NAMES,
    "completion": ("response",),
    "output": ("response",),
    "reply": ("completion", "response", "output"),
    "system": ("system_prompt", "system_message", "system_instruction"),
    "tools": ("functions",),
    "reasoning": ("reasoning_content", "thinking"),
    "label": ("kto_tag",),
    "weight": (*WEIGHT_COLUMNS[1:], "train", "training", "loss", "loss_mask", *INVERTED),
    "assistant_masks": ("assistant_mask", "assistant_tokens_mask"),
    "chosen": ("chosen_response", "response_chosen", "preferred_output"),
    "rejected": ("rejected_response", "response_rejected", "non_preferred_output"),
    "question": ("prompt", "messages", *CHAT_NAMES, "instruction", "query", "input"),
}
ANSWER_FIELDS = {"completion", "output", "text", "input_ids"}
KINDS_WITH_MEDIA = ("chat", "completion", "alpaca")
MEDIA = re.compile(r"(image|img|audio|video)s?(_(url|path|file|name|bytes|base64)s?|_?\d+)?")


@dataclass(frozen=True)
class Layout:
    kind: str
    keys: dict[str, str]
    """By field, as the record spells them."""
    others: tuple[str, ...]
    media: tuple[str, ...]
    """Those of `others` without which a question may make no sense."""
    is_named: bool
    """Whether --columns gave a field that the kind needs."""


def plain_key(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.replace("\ufeff", "").strip().casefold())


class Columns:
    def __init__(self, named: Mapping[str, str]) -> None:
        """A field that is named "" is read from no column."""
        self.named = {field: name for field, name in named.items() if name.strip()}
        self._ignored = named.keys() - self.named.keys()
        self.unused = list(self.named)
        """The named fields that no record has been read from."""
        self.unread: dict[str, None] = {}
        """In the order in which they were met."""
        self.layout_of = lru_cache(maxsize=64)(self._find_layout)

    def note_unread(self, name: str) -> None:
        if len(self.unread) < MOST_UNREAD:
            self.unread[name[:100] if name.strip() else "(no name)"] = None

    def wanted(self, names: Iterable[str], with_media: bool) -> list[str]:
        """Of a table's columns, those that some row may be read from. Its nulls decide that."""
        keys = tuple(names)
        found: dict[str, None] = {}
        while layout := self.layout_of(keys):
            found |= dict.fromkeys([*layout.keys.values(), *(layout.media if with_media else ())])
            for field, key in layout.keys.items():
                rivals = (field, *ALSO_CALLED.get(field, ())) if field not in self.named else ()
                found |= dict.fromkeys(other for other in keys if plain_key(other) in rivals)
                if field == KINDS[layout.kind][0][0]:
                    keys = tuple(other for other in keys if other != key)
        return list(found)

    def describe_mismatch(self, keys: Iterable[str]) -> str:
        """The end of a sentence about keys that fit no kind."""
        found = ", ".join(repr(key[:40]) for key in list(keys)[:KEYS_SHOWN]) or "none"
        named = "".join(f"{name!r}, " for name in self.named.values())
        return (
            f"{found}, where Tiercel looks for {named}text, prompt and completion, messages, "
            "conversations, instruction and output, or input_ids. Name others with --columns, "
            "such as --columns text=body or --columns prompt=question,completion=answer."
        )

    def _find_layout(self, keys: tuple[str, ...]) -> Layout | None:
        spellings: dict[str, list[str]] = {}
        for key in keys:
            spellings.setdefault(plain_key(key), []).append(key)
        pair = self._match("preference", spellings, {})
        if pair and self._says_what_to_learn(pair):
            pair = None
        for kind, (needed, optional) in KINDS.items():
            if not pair and self.named.keys() & {*needed, *optional}:
                layout = self._match(kind, spellings, self.named)
                if layout and (used := self.named.keys() & layout.keys.keys()):
                    self.unused = [field for field in self.unused if field not in used]
                    return layout
        found = (
            pair if kind == "preference" else self._match(kind, spellings, {}) for kind in KINDS
        )
        return next(filter(None, found), None)

    def _says_what_to_learn(self, pair: Layout) -> bool:
        taken = map(plain_key, self.named.values())
        return bool(self.named.keys() & ANSWER_FIELDS) or plain_key(pair.keys["chosen"]) in taken

    def _match(
        self, kind: str, spellings: dict[str, list[str]], named: Mapping[str, str]
    ) -> Layout | None:
        needed, optional = KINDS[kind]
        taken = {plain_key(name) for name in named.values()}
        found = {}
        for field in (*needed, *optional):
            names = [name for name in (field, *ALSO_CALLED.get(field, ())) if name not in taken]
            if field in named:
                names = [plain_key(named[field])]
            keys = next((spellings[name] for name in names if name in spellings), None)
            if keys and field not in self._ignored:
                found[field] = [named[field]] if keys.count(named.get(field, "")) == 1 else keys
        if not found.keys() >= set(needed):
            return None
        for field, keys in found.items():
            if len(keys) > 1:
                raise Broken(f"both {keys[0]!r} and {keys[1]!r} could be the {field}. Rename one.")
        read = {field: keys[0] for field, keys in found.items()}
        others = [key for keys in spellings.values() for key in keys if key not in read.values()]
        media = [k for k in others if kind in KINDS_WITH_MEDIA and MEDIA.fullmatch(plain_key(k))]
        return Layout(kind, read, tuple(others), tuple(media), bool(named.keys() & set(needed)))
