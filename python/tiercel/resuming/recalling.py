"""Completes a command's options with those of the run that it resumes."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tiercel import _engine, hub, values
from tiercel.budget import Budget
from tiercel.dataset.sources import PREPARED_NAME, format_of
from tiercel.dataset.template_source import DATE_ARGUMENT
from tiercel.errors import UserError
from tiercel.options import Options, spelled
from tiercel.options.base import RIVALS
from tiercel.report import Reporter
from tiercel.resuming import local, unrecorded
from tiercel.resuming.keeping import READING_RULES, TEMPLATE_NAMES, kept_before_a_checkpoint
from tiercel.resuming.kinds import KEPT
from tiercel.resuming.wording import announce


@dataclass(frozen=True)
class Resumed:
    options: Options
    rereads_data: bool = False
    """Whether the run began under other rules for turning records into tokens."""
    facts: dict[str, str] | None = None
    """The `settings` of its manifest. None for a run that starts from the beginning."""


def resume(
    model: str,
    data: list[Path],
    given: Options,
    job: _engine.Job | None,
    reporter: Reporter,
) -> Resumed:
    """All ranks call it, and get what the first one finds."""
    # No option of reading changes a prepared set.
    is_prepared = len(data) == 1 and (
        format_of(data[0]) == "prepared" or os.path.isfile(data[0] / PREPARED_NAME)
    )
    found = {} if job and job.rank else _find(model, is_prepared, given, reporter)
    if job:
        found = json.loads(job.exchange(json.dumps(found))[0])
    if not found:
        return Resumed(given)

    taken = _left_open(given, found["options"])
    try:
        options = replace(given, **Options.parse(taken).for_engine())
    except UserError as error:
        raise UserError(f"{found['source']} has an option that cannot be read: {error}") from None
    arguments = options.template_arg or {}
    if found["date"] and not is_prepared and DATE_ARGUMENT not in arguments:
        options = replace(options, template_arg=arguments | {DATE_ARGUMENT: found["date"]})
    announce(given, options, found["source"], reporter)
    return Resumed(options, found["rereads_data"], found["facts"])


def _find(model: str, is_prepared: bool, given: Options, reporter: Reporter) -> dict[str, Any]:
    if given.out is None or not (given.resume or given.resume_from):
        return {}
    run = _engine.find_stored_run(given.for_engine())
    source = str(run.source) if run else f"the last command for {given.out}"
    if run is None and (given.resume_from or not kept_before_a_checkpoint(given.out)):
        return {}
    kept = _decoded(run.caller_options if run else kept_before_a_checkpoint(given.out), source)
    rereads_data = False
    if run and kept.get("reading_rules") != READING_RULES:
        rereads_data = not is_prepared and (run.model_files / "tokenizer.json").exists()
    if run and not kept:
        kept = unrecorded.canary_options(run.model_files)
        if rereads_data:
            kept |= unrecorded.reading_options(run, hub.find_model(model, Budget(given.memory)))

    # The engine's values come first, since they include what it chose itself.
    stored = _of_engine(run.options) if run else {}
    stored |= _unless_decided(kept, stored)
    stored = {name: value for name, value in stored.items() if name in KEPT}
    template = stored.get("chat_template", {})
    if not isinstance(template, dict) and str(template).lower() not in TEMPLATE_NAMES:
        del stored["chat_template"]  # It could be taken for a path.

    here, elsewhere = local.recall(kept.get("local"))
    if (
        run
        and run.device.startswith("CPU")
        and given.device != "cuda"
        and local.can_start(run.ranks)
    ):
        here.setdefault("ranks", run.ranks)
    lost = list(_unless_decided(dict.fromkeys(elsewhere), given.for_engine() | here))
    if "eval_data" in lost:
        stored.pop("eval_every", None)
    if lost:
        reporter.display.say(
            f"Not taken, since they were for another machine or are no longer found: "
            f"{', '.join(map(spelled, lost))}. Give them again if you want them."
        )
    return {
        "source": source,
        "options": stored | here,
        "date": kept.get("date"),
        "rereads_data": rereads_data,
        "facts": run and run.facts,
    }


def _decoded(texts: Mapping[str, str], source: str) -> dict[str, Any]:
    try:
        return {name: json.loads(text) for name, text in texts.items()}
    except (ValueError, RecursionError):
        raise UserError(f"the options in {source} are damaged. Name another checkpoint.") from None


def _of_engine(texts: Mapping[str, str]) -> dict[str, Any]:
    flags = {name for name, read in Options.readers().items() if read is values.flag}
    named = {name.removeprefix("--").replace("-", "_"): text for name, text in texts.items()}
    return {name: text == "on" if name in flags else text for name, text in named.items()}


def _unless_decided(stored: Mapping[str, Any], decided: Mapping[str, object]) -> dict[str, Any]:
    return {
        name: value
        for name, value in stored.items()
        if name not in decided and RIVALS.get(name) not in decided
    }


def _left_open(given: Options, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out what would contradict the command."""
    taken = _unless_decided(stored, given.for_engine())
    ranks = taken.get("ranks")
    if _engine.find_launch() or (given.grid and math.prod(given.grid) != ranks):
        taken.pop("ranks", None)
    if given.time_limit and str(taken.get("save_every")) == "0":
        del taken["save_every"]
    return taken
