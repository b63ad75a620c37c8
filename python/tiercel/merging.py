"""`tiercel.merge`: a plain model from an adapter and its base."""

import os
from dataclasses import dataclass
from pathlib import Path

from tiercel import _engine
from tiercel.console.opening import open_display
from tiercel.console.stopping import unwinding_on_signals
from tiercel.errors import UserError
from tiercel.files import hub, outputs
from tiercel.memory.budget import Budget
from tiercel.options import values
from tiercel.options.base import OptionSet, choice, option, python_option
from tiercel.preparing.work import MERGING, Work
from tiercel.reporting.reporter import Reporter

MERGE = "the merged model"


@dataclass(frozen=True, kw_only=True)
class MergeOptions(OptionSet):
    out: Path = option(MERGE, values.path, "DIR", "folder for it (required)")
    overwrite: bool | None = option(MERGE, values.flag, "", "replace a model or other files in DIR")
    save_dtype: str | None = choice(
        MERGE,
        "of its weights (the base's, or fp32 if that would lose the adapter)",
    )
    base: Path | None = python_option(
        MERGE, values.path, "MODEL", "hub name or folder of the base (what the adapter names)"
    )
    memory: int | None = python_option(
        MERGE, values.size, "SIZE", "cap on resident memory, whose use does not grow with the model"
    )

    def check(self) -> None:
        if self.out is None:
            raise UserError("--out is missing. Name a folder for the merged model.")


def merge(model: str | os.PathLike[str], **options: object) -> Path:
    """Adds the LoRA adapter `model`, a hub name or a folder, to its base model, and returns `out`.

    The options are those of `tiercel merge`: `out`, `overwrite`, `save_dtype`, `base`, `memory`.
    """
    with unwinding_on_signals(), open_display() as display:
        chosen = MergeOptions.read(options)
        outputs.finish_output_save(chosen.out, overwrites=bool(chosen.overwrite))
        name = os.fspath(model)
        budget = Budget(chosen.memory)
        source = hub.find_model(name, budget, base=str(chosen.base) if chosen.base else None)
        if source.adapter is None:
            raise UserError(
                f"{name} is not an adapter. Name a folder that has {hub.ADAPTER_CONFIG}, such "
                "as the --out of `tiercel train --lora`."
            )
        job = chosen.for_engine(model=source.folder, adapter=source.adapter)
        with Work(budget, [source], MERGING, job, out=chosen.out) as work:
            work.admit_engine()
            work.fetch_weights()
        _engine.merge(job, Reporter(display))
    return chosen.out
