"""`tiercel merge`."""

from tiercel import merging
from tiercel.commands.parsing import Commands, add_model_command
from tiercel.console.streams import conclude


def declare(commands: Commands) -> None:
    add_model_command(
        commands,
        "merge",
        _run,
        merging.MergeOptions,
        summary="add a LoRA adapter to its base model",
        usage="ADAPTER --out DIR [options]",
        source=("ADAPTER", "a hub name or a folder, as `train --lora` or peft leaves it"),
    )


def _run(model: str, **options: object) -> None:
    conclude(f"Saved {merging.merge(model, **options)}.")
