"""`tiercel generate`."""

import sys
from typing import Any

from tiercel import generation
from tiercel.commands.parsing import Commands, add_model_command
from tiercel.console.display import PlainDisplay, printable
from tiercel.options.inference import GenerateOptions


def declare(commands: Commands) -> None:
    add_model_command(
        commands,
        "generate",
        _run,
        GenerateOptions,
        summary="answer or continue a prompt",
        usage="MODEL --prompt TEXT [options]",
    )


def _run(model: str, **options: Any) -> None:
    try:
        result = generation.generate(model, on_text=_write, **options)
        _write("\n")
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        return
    if not result.stopped:
        PlainDisplay().say(
            f"The text is cut off after {len(result.token_ids)} tokens, by --max-tokens or the "
            "model's limit."
        )


def _write(text: str) -> None:
    """What a model writes may not command a terminal, but goes anywhere else as it is."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
