"""`tiercel doctor`."""

import json

from tiercel import machine
from tiercel.commands.parsing import Commands, add_json_flag
from tiercel.console.streams import present


def declare(commands: Commands) -> None:
    parser = commands.add_parser(
        "doctor",
        help="show what this machine offers",
        description="Show what this machine offers, and why a GPU or MPI cannot be used.",
        allow_abbrev=False,
    )
    parser.set_defaults(command=_run)
    add_json_flag(parser)


def _run(as_json: bool) -> None:
    facts = machine.doctor()
    present(json.dumps(facts, indent=2) if as_json else machine.describe(facts))
