"""`tiercel eval`."""

import json
from dataclasses import asdict

from tiercel import evaluation
from tiercel.commands.parsing import Commands, add_json_flag, add_model_command
from tiercel.console.streams import present
from tiercel.options.inference import EvalOptions
from tiercel.ranks.job import is_first_process


def declare(commands: Commands) -> None:
    parser = add_model_command(
        commands,
        "eval",
        _run,
        EvalOptions,
        summary="measure a model's loss on some data",
        usage="MODEL DATA... [--json] [options]",
        data_help="files or folders of text, chats or token ids",
    )
    add_json_flag(parser)


def _run(model: str, data: list[str], as_json: bool, **options: object) -> None:
    result = evaluation.evaluate(model, data, **options)
    if is_first_process():
        present(json.dumps(asdict(result), indent=2) if as_json else str(result))
