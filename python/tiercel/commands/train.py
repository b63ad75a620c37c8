"""`tiercel train`."""

from tiercel import training
from tiercel.commands.parsing import Commands, add_model_command
from tiercel.console.streams import conclude
from tiercel.options import Options
from tiercel.ranks.job import is_first_process


def declare(commands: Commands) -> None:
    add_model_command(
        commands,
        "train",
        _run,
        Options,
        summary="fine-tune or pre-train a model",
        usage="MODEL DATA... --out DIR [options]",
        data_help="files or folders of text, chats or token ids",
    )


def _run(model: str, data: list[str], **options: object) -> None:
    result = training.train(model, data, **options)
    done = "Nothing to do: the run saved" if result.had_finished else "Saved"
    line = f"{done} {result.out} after step {result.steps}, at loss {result.loss:.4f}."
    if result.eval_loss is not None:
        line += f" The held-out loss is {result.eval_loss:.4f}."
    if is_first_process():
        conclude(line)
