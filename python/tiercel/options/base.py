"""How an option is declared and read. A command's options inherit from the groups it takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple, Self

from tiercel import _engine
from tiercel.errors import UserError
from tiercel.options import values
from tiercel.options.defaults import with_defaults
from tiercel.options.names import spelled, suggest


class Declaration(NamedTuple):
    group: str
    read: values.Reader[Any]
    metavar: str
    help: str
    repeats: bool
    """Then the command line gives `read` a list."""
    is_for_engine: bool


def option(
    group: str, read: values.Reader[Any], metavar: str, help_text: str, repeats: bool = False
) -> Any:
    """One that the engine reads under the same name. `with_defaults` completes the help."""
    return _declare(group, read, metavar, help_text, repeats, is_for_engine=True)


def python_option(
    group: str, read: values.Reader[Any], metavar: str, help_text: str, repeats: bool = False
) -> Any:
    """One that this package reads, and does not hand on."""
    return _declare(group, read, metavar, help_text, repeats, is_for_engine=False)


def choice(group: str, help_text: str) -> Any:
    """One that takes a word from the engine's list for it."""
    return option(group, values.keyword, "", help_text)


def _declare(
    group: str,
    read: values.Reader[Any],
    metavar: str,
    help_text: str,
    repeats: bool,
    is_for_engine: bool,
) -> Any:
    repeats = repeats or read is values.places
    declared = Declaration(group, read, metavar, help_text, repeats, is_for_engine)
    return field(default=None, metadata={"declared": declared})


def _completed(name: str, declared: Declaration) -> Declaration:
    if words := _engine.choices.get(name):
        declared = declared._replace(read=values.one_of(*words), metavar="|".join(words))
    return declared._replace(help=with_defaults(declared.help, name))


@dataclass(frozen=True, kw_only=True)
class OptionSet:
    """What the user chose. None leaves the choice to the engine."""

    ARGUMENTS: ClassVar[Mapping[str, values.Reader[Any]]] = {"model": values.path}
    """What the command takes beside its options. A `--config` file may name those too."""

    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        """With the engine's choices and defaults."""
        return {each.name: _completed(each.name, each.metadata["declared"]) for each in fields(cls)}

    @classmethod
    def readers(cls) -> dict[str, values.Reader[Any]]:
        return {name: declared.read for name, declared in cls.declarations().items()}

    @classmethod
    def with_config(cls, given: Mapping[str, object]) -> dict[str, object]:
        """`given`, with what it leaves open taken from the file that its `config` names."""
        merged = dict(given)
        if (file := merged.pop("config", None)) is None:
            return merged
        from tiercel.options.config_file import fill_from_config

        path = _read_one("config", values.path, file)
        return fill_from_config(merged, path, cls.readers(), cls.ARGUMENTS)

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

    def as_dict(self) -> dict[str, object]:
        """The options that are set."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def for_engine(self, **more: object) -> dict[str, object]:
        """Those of them that the engine reads, with `more`. It refuses a key that it does not."""
        names = (each.name for each in fields(self) if each.metadata["declared"].is_for_engine)
        chosen = {name: getattr(self, name) for name in names} | more
        return {name: value for name, value in chosen.items() if value is not None}


def _read_one(name: str, read: values.Reader[values.Value], value: object) -> values.Value:
    try:
        return read(value)
    except ValueError as expected:
        raise UserError(f"{spelled(name)} takes {expected}, not {value!r}.") from None
