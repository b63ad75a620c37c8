"""`tiercel plan`."""

import json

from tiercel import planning
from tiercel.commands.parsing import Commands, add_json_flag, add_model_command
from tiercel.console.display import printable
from tiercel.console.streams import present
from tiercel.options.plan import PlanOptions
from tiercel.ranks.job import is_first_process


def declare(commands: Commands) -> None:
    parser = add_model_command(
        commands,
        "plan",
        _run,
        PlanOptions,
        summary="show how a run would go, and what would speed it up",
        usage="MODEL [DATA...] [train's options] [--cluster NAME_OR_FILE] [--json]",
        data_help="as for train, to count the steps (--steps, or 1000)",
        needs_data=False,
    )
    add_json_flag(parser)


def _run(model: str, data: list[str] | None, as_json: bool, **options: object) -> None:
    from tiercel.planning.text import describe

    plan = planning.plan(model, data or [], **options)
    if is_first_process():
        present(json.dumps(plan, indent=2) if as_json else printable(describe(plan)))
