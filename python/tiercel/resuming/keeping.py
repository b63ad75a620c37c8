"""The options that a run gives the engine for its checkpoints."""

import json
import os
from pathlib import Path

from tiercel.dataset.template_source import BUILT_IN, find_templates
from tiercel.files.hub import ModelSource
from tiercel.options import Options
from tiercel.options.data import NO_TEMPLATE
from tiercel.resuming import local, notes
from tiercel.resuming.kinds import KEPT

TEMPLATE_NAMES = (*BUILT_IN, NO_TEMPLATE)
READING_RULES = 2
"""Raise it when records become other tokens than before. A run that does not say has 1."""


def keep(options: Options, model: ModelSource, date: str) -> dict[str, str]:
    """As JSON, by name. `date` is the one that the chat template printed, if any."""
    kept = {name: value for name, value in options.as_dict().items() if name in KEPT}
    if options.chat_template and str(options.chat_template).lower() not in TEMPLATE_NAMES:
        kept["chat_template"] = find_templates(model.tokenizer_folder, options.chat_template)
    if isinstance(options.save_every, float):
        kept["save_every"] = f"{options.save_every:f}s"
    kept |= {"reading_rules": READING_RULES, "date": date or None, "local": local.keep(options)}
    texts = {name: json.dumps(value) for name, value in kept.items() if value is not None}
    notes.write(_key_of(options.out), texts)
    return texts


def kept_before_a_checkpoint(out: Path) -> dict[str, str]:
    """What `keep` returned for a run in `out` that began to train, and never saved."""
    return notes.read(_key_of(out)) if (out / "metrics.jsonl").exists() else {}


def forget(out: Path) -> None:
    """Once a checkpoint or the finished run's record has the options."""
    notes.remove(_key_of(out))


def _key_of(out: Path) -> str:
    return os.path.realpath(out)
