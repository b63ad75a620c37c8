"""`tiercel.export`: a model from a checkpoint."""

import os
from dataclasses import dataclass
from pathlib import Path

from tiercel import _engine
from tiercel.console.opening import open_display
from tiercel.console.stopping import unwinding_on_signals
from tiercel.errors import UserError
from tiercel.files import canary_lists
from tiercel.options import values
from tiercel.options.base import OptionSet, choice, option
from tiercel.reporting.reporter import Reporter

EXPORT = "the exported model"


@dataclass(frozen=True, kw_only=True)
class ExportOptions(OptionSet):
    out: Path = option(EXPORT, values.path, "DIR", "folder for it (required)")
    overwrite: bool | None = option(
        EXPORT, values.flag, "", "replace a model or other files in DIR"
    )
    save_dtype: str | None = choice(EXPORT, "of its weights (as the run's)")

    def check(self) -> None:
        if self.out is None:
            raise UserError("--out is missing. Name a folder for the exported model.")


def export(checkpoint: str | os.PathLike[str], **options: object) -> int:
    """Writes a checkpoint as a Hugging Face folder in `out`, and returns its step.

    `checkpoint` is its folder, or the `out` of a run, whose newest whole one is taken. The options
    are those of `tiercel export`: `out`, `overwrite` and `save_dtype`.
    """
    with unwinding_on_signals(), open_display() as display:
        chosen = ExportOptions.read(options)
        canary_lists.require_none_in(chosen.out)
        folder = Path(os.path.expanduser(checkpoint))
        return _engine.export_checkpoint(chosen.for_engine(checkpoint=folder), Reporter(display))
