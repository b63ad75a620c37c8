"""What the commands' parsers have in common."""

import argparse
from collections.abc import Callable
from typing import Any, TypeAlias

from tiercel.errors import UserError
from tiercel.files import outputs
from tiercel.options import values
from tiercel.options.base import OptionSet
from tiercel.options.names import spelled

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_model_command(
    commands: Commands,
    name: str,
    run: Callable[..., int | None],
    options: type[OptionSet],
    *,
    summary: str,
    usage: str,
    data_help: str | None = None,
    needs_data: bool = True,
    source: tuple[str, str] = ("MODEL", "a hub name or a folder"),
) -> argparse.ArgumentParser:
    """`run` gets `model`, `data` if there is help for it, and every option, as keywords.

    It may return an exit code.
    """
    parser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}. Defaults are in parentheses.",
        usage=f"%(prog)s {usage}",
        allow_abbrev=False,
    )
    # Either may come from --config. With nargs="?" or "*", options could not stand between them.
    arguments = [parser.add_argument("model", metavar=source[0], help=source[1])]
    if data_help:
        arguments.append(parser.add_argument("data", metavar="DATA", nargs="+", help=data_help))
    for argument in arguments:
        argument.required = False
    parser.add_argument(
        "--config", metavar="FILE", help="YAML file of options, which these override"
    )
    _add_options(parser, options)

    def command(**given: object) -> int | None:
        merged = options.with_config(given)
        for needed in ["model", "data"] if data_help and needs_data else ["model"]:
            if not merged[needed]:
                missing = source[0] if needed == "model" else "DATA"
                raise UserError(f"{missing} is missing. Run: tiercel {name} {usage}")
        with outputs.configured_by(given["config"]):
            return run(**merged)

    parser.set_defaults(command=command)
    return parser


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")


def _add_options(parser: argparse.ArgumentParser, options: type[OptionSet]) -> None:
    declarations = options.declarations()
    titles = dict.fromkeys(declared.group for declared in declarations.values())
    groups = {title: parser.add_argument_group(title) for title in titles}
    for name, declared in declarations.items():
        kind: dict[str, Any] = {"action": "store_true", "default": None}
        if declared.read is not values.flag:
            kind = {
                "action": "append" if declared.repeats else "store",
                "metavar": declared.metavar,
            }
        help_text = declared.help.replace("%", "%%")
        groups[declared.group].add_argument(spelled(name), help=help_text, **kind)
