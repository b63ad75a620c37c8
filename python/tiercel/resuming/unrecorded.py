"""The data options of a run that recorded none, as far as its files show them.

Such a run joined prompts and completions as they were, and went on without what a record lost.
"""

from collections import Counter
from contextlib import suppress
from datetime import date
from pathlib import Path

from tiercel import _engine
from tiercel.dataset.settings import read_settings
from tiercel.dataset.template_source import date_for, find_templates
from tiercel.files.canary_lists import LIST_NAME
from tiercel.files.hub import ModelSource
from tiercel.options.data import DROPPABLE, NO_TEMPLATE, ChatOptions


def reading_options(run: _engine.StoredRun, model: ModelSource) -> dict[str, object]:
    saved = find_templates(run.model_files)
    is_models_own = saved == find_templates(model.tokenizer_folder)
    return {
        "chat_template": NO_TEMPLATE if is_models_own or not saved else saved,
        "drop": DROPPABLE,
        "skip_broken": True,
        # The day of its last checkpoint is the best guess.
        "date": date_for(saved, ChatOptions())
        and str(date.fromtimestamp(run.source.stat().st_mtime)),
    }


def canary_options(model_files: Path) -> dict[str, object]:
    listed = read_settings(model_files / LIST_NAME)
    with suppress(KeyError, AttributeError, TypeError, ValueError):
        secrets = Counter(listed["repeats"].values())
        return {
            "canaries": max(secrets.values()),
            "canary_repeats": list(secrets),
            "holdout": listed.get("holdout") or None,
        }
    return {}
