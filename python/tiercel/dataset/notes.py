"""What a token file says of its own making, as JSON at its end."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, get_origin, get_type_hints

from tiercel import _engine
from tiercel.dataset.packed import PackedNames
from tiercel.errors import UserError

VERSION = 1


@dataclass
class Notes:
    files: PackedNames = field(default_factory=PackedNames)
    kinds: dict[str, int] = field(default_factory=dict)
    """How many records were of each."""
    skipped: int = 0
    warnings: list[str] = field(default_factory=list)
    vocabulary: str = ""
    """A digest of the tokenizer's, if one was used."""
    template: str = ""
    """The chat template, if one was used."""
    stop_ids: list[int] = field(default_factory=list)
    """The tokens that end its answers and its documents."""
    date: str = ""
    """The day that the template was told, if it asked."""
    template_arguments: dict[str, object] = field(default_factory=dict)
    train_on: str = ""
    """Empty if it is not known, or not the same for all records."""
    columns: dict[str, str] = field(default_factory=dict)
    """As --columns named them."""
    unused_columns: list[str] = field(default_factory=list)
    """The fields of `columns` that no record has."""
    unread: list[str] = field(default_factory=list)
    """The columns that have values and were not read."""

    def absorb(self, other: Self) -> None:
        """Accounts for the documents of another file, which follow those so far."""
        for file in other.files:
            self.files.append(file)
        for kind, count in other.kinds.items():
            self.kinds[kind] = self.kinds.get(kind, 0) + count
        self.skipped += other.skipped
        self.vocabulary = self.vocabulary or other.vocabulary
        self.stop_ids += other.stop_ids
        self.train_on = self.train_on if self.train_on == other.train_on else ""
        self.date = self.date or other.date
        self.unread += [name for name in other.unread if name not in self.unread]

    def dump(self) -> str:
        return json.dumps({"version": VERSION, **vars(self)}, default=list)

    @classmethod
    def of(cls, file: _engine.TokenFile, path: Path) -> Self:
        try:
            stored = json.loads(file.notes())
            if stored.pop("version") != VERSION:
                raise UserError(f"{path} is from another version of Tiercel. Prepare it again.")
            if not isinstance(files := stored.pop("files", []), list):
                raise TypeError
            notes = cls(PackedNames(files), **stored)
            kinds = get_type_hints(cls).items()
            given = vars(notes)
            if not all(isinstance(given[name], get_origin(kind) or kind) for name, kind in kinds):
                raise TypeError
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise UserError(f"{path} is damaged. Prepare the data again.") from None
        return notes
