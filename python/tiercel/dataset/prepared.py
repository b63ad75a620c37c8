"""Opens a set that `tiercel data --out` wrote, for a model that it must fit."""

from collections.abc import Callable
from pathlib import Path

from tiercel import _engine
from tiercel.dataset.notes import Notes
from tiercel.dataset.template_source import find_templates
from tiercel.errors import UserError
from tiercel.files.hub import ModelSource
from tiercel.options.data import DataOptions


def open_prepared(
    path: Path,
    model: ModelSource,
    vocabulary_digest: Callable[[], str],
    progress: Callable[[float], None],
) -> tuple[_engine.TokenFile, Notes]:
    file = _engine.TokenFile(path)
    notes = Notes.of(file, path)
    can_compare = notes.vocabulary and (model.tokenizer_folder / "tokenizer.json").is_file()
    if file.header.largest_id >= _engine.vocabulary_size(model.folder) or (
        can_compare and notes.vocabulary != vocabulary_digest()
    ):
        raise UserError(
            f"{path} was prepared with another tokenizer than that of {model.name}. Run "
            "`tiercel data` again with this model."
        )
    file.verify(progress)
    return file, notes


def check_options(path: Path, notes: Notes, model: ModelSource, options: DataOptions) -> None:
    """Refuses an option that asks for other tokens or targets than the set has."""
    arguments = (options.template_arg or {}).items() if notes.template else ()
    # The held-out files are read afresh, and may be what the columns are named for.
    may_name_columns = getattr(options, "eval_data", None) or options.columns == notes.columns
    differences = {
        "--chat-template": not _has_template(notes, model, options),
        "--template-arg": any(
            value != notes.template_arguments.get(name) and value != notes.date
            for name, value in arguments
        ),
        "--train-on": options.train_on not in (None, notes.train_on),
        "--columns": options.columns and not may_name_columns,
    }
    if option := next((option for option, differs in differences.items() if differs), None):
        raise UserError(
            f"{path} is prepared already, and does not say that it was with this {option}. Leave "
            "the option out, or give it to `tiercel data` and prepare the set again."
        )


def _has_template(notes: Notes, model: ModelSource, options: DataOptions) -> bool:
    if options.chat_template is None:
        return True
    chosen = find_templates(model.tokenizer_folder, options.chat_template).get("default")
    if notes.template:
        return chosen is not None and chosen in notes.template  # Which may set its arguments first.
    return options.joins_pairs or "completion" not in notes.kinds
