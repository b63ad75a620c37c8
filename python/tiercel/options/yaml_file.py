"""A small YAML file of the user's, as nodes that know their lines."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tiercel.errors import UserError
from tiercel.files.decoding import decode

MOST_BYTES = 256 << 10
MOST_DEPTH = 32
# A line up to its value, where text copied from a web page has no-break spaces.
LAYOUT = re.compile(r"^[ \xa0]*(-[ \xa0]+)?([\w-]+[ \xa0]*:[ \xa0]*)?", re.MULTILINE)
# Around text that was copied from a chat or a README.
FENCE = re.compile(r"\A(\s*)```\w*(\n.*\n)```\s*\Z", re.DOTALL)

Entries = list[tuple[yaml.Node, yaml.Node]]


def name_of(key: yaml.Node) -> str:
    return str(key.value).strip().lower().lstrip("-").replace("-", "_")


def is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def entries_of(node: yaml.Node) -> Entries | None:
    """Of a mapping whose keys are plain."""
    if isinstance(node, yaml.MappingNode) and all(
        isinstance(key, yaml.ScalarNode) for key, _ in node.value
    ):
        return list(node.value)
    return None


@dataclass(frozen=True)
class YamlFile:
    path: Path
    option: str
    """That names the file."""
    content: str
    """What it should hold, and a line of that."""
    example: str

    def place(self, mark: Any) -> str:
        return f"{self.path}, line {mark.line + 1}" if mark else str(self.path)

    def entries(self) -> Entries:
        text = LAYOUT.sub(lambda match: match[0].replace("\xa0", " "), self._text())
        text = FENCE.sub(r"\1\2", text)
        try:
            self._check_nesting(text)
            root = yaml.compose(text, yaml.SafeLoader)
        except yaml.YAMLError as error:
            raise self.syntax_error(error) from None
        if root is None or is_null(root):
            return []
        if (entries := entries_of(root)) is None:
            raise UserError(
                f"{self.path} is not a list of {self.content}. "
                f"Write lines such as `{self.example}`."
            )
        return entries

    def syntax_error(self, error: yaml.YAMLError) -> UserError:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        return UserError(
            f"{self.place(mark)}: {problem}. "
            f"Write YAML such as `{self.example}`, indented by spaces."
        )

    def _text(self) -> str:
        try:
            with self.path.open("rb") as stream:
                content = stream.read(MOST_BYTES + 1)
        except OSError as error:
            raise UserError(
                f"cannot read {self.path}: {error.strerror}. Check {self.option}."
            ) from None
        if len(content) > MOST_BYTES:
            raise UserError(
                f"{self.path} is over {MOST_BYTES >> 10} KiB. "
                f"Give {self.option} a file of {self.content}."
            )
        try:
            return decode(content)
        except UnicodeError as error:
            raise UserError(f"{self.path}: {error}") from None

    def _check_nesting(self, text: str) -> None:
        """An alias of a list or a mapping is refused, because a few can stand for gigabytes."""
        depth = 0
        collections = set()
        for event in yaml.parse(text, yaml.SafeLoader):
            place = self.place(event.start_mark)
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
                collections.add(event.anchor)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_DEPTH:
                raise UserError(f"{place} is nested more than {MOST_DEPTH} deep. Flatten it.")
            if isinstance(event, yaml.AliasEvent) and event.anchor in collections:
                raise UserError(f"{place}: an alias may only stand for one value. Write it out.")
