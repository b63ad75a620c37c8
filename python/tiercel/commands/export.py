"""`tiercel export`."""

from tiercel import exporting
from tiercel.commands.parsing import Commands, add_model_command
from tiercel.console.streams import conclude


def declare(commands: Commands) -> None:
    add_model_command(
        commands,
        "export",
        _run,
        exporting.ExportOptions,
        summary="make a Hugging Face folder of a checkpoint",
        usage="CHECKPOINT --out DIR [options]",
        source=("CHECKPOINT", "a checkpoint's folder, or a run's --out for its newest"),
    )


def _run(model: str, **options: object) -> None:
    step = exporting.export(model, **options)
    conclude(f"Saved {options['out']} from the checkpoint of step {step}.")
