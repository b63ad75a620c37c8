"""How an option is declared and read. A command's options inherit from the groups it takes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any, Self

from tiercel.errors import UserError
from tiercel.options import values

RIVALS = {"steps": "epochs", "epochs": "steps", "holdout": "eval_data", "eval_data": "holdout"}
"""Giving one of a pair also overrides the other one, in a file or a checkpoint."""


def option(
    group: str, read: values.Reader[Any], metavar: str, help_text: str, repeats: bool = False
) -> Any:
    """An option that `repeats` reaches `read` as a list when it comes from the command line."""
    repeats = repeats or read is values.places
    about = {"group": group, "read": read, "metavar": metavar, "help": help_text}
    return field(default=None, metadata=about | {"repeats": repeats})


def choice(group: str, choices: str, help_text: str) -> Any:
    return option(group, values.one_of(*choices.split("|")), choices, help_text)


def spelled(name: str) -> str:
    """An option's name on the command line."""
    return "--" + name.replace("_", "-")


def suggest(name: str, known: Iterable[str]) -> str:
    guesses = get_close_matches(name, list(known), n=1)
    return f"Did you mean {guesses[0]}?" if guesses else "The command's --help lists them."


@dataclass(frozen=True, kw_only=True)
class OptionSet:
    """What the user chose. None leaves the choice to the engine."""

    @classmethod
    def readers(cls) -> dict[str, values.Reader[Any]]:
        return {option.name: option.metadata["read"] for option in fields(cls)}

    @classmethod
    def with_config(cls, given: Mapping[str, object]) -> dict[str, object]:
        """`given`, with what it leaves open taken from the file that its `config` names."""
        merged = dict(given)
        if (file := merged.pop("config", None)) is None:
            return merged
        from tiercel.options.config_file import fill_from_config

        return fill_from_config(merged, _read_one("config", values.path, file), cls.readers())

    @classmethod
    def read(cls, given: Mapping[str, object]) -> Self:
        """Converts and checks values, which may be text as on the command line."""
        options = cls.parse(given)
        options.check()
        return options

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> Self:
        """The same for options that are not complete yet, and so cannot be checked together."""
        readers = cls.readers()
        chosen = {}
        for name, value in cls.with_config(given).items():
            if name not in readers:
                raise UserError(f"there is no option {name}. {suggest(name, readers)}")
            if value is not None:
                chosen[name] = _read_one(name, readers[name], value)
        return cls(**chosen)

    def check(self) -> None:
        """Refuses options that do not go together. An override calls this too."""

    def for_engine(self, **more: object) -> dict[str, object]:
        """The options that are set, as `_engine` takes them."""
        return {name: value for name, value in (vars(self) | more).items() if value is not None}


def _read_one(name: str, read: values.Reader[values.Value], value: object) -> values.Value:
    try:
        return read(value)
    except ValueError as expected:
        raise UserError(f"{spelled(name)} takes {expected}, not {value!r}.") from None
