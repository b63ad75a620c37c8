"""Completes a command's options with those of the run that it resumes."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from tiercel import _engine
from tiercel.dataset.sources import PREPARED_NAME, Names, format_of
from tiercel.dataset.template_source import DATE_ARGUMENT
from tiercel.errors import UserError
from tiercel.files import canary_lists, hub, outputs
from tiercel.memory.budget import Budget
from tiercel.options import Options, TrainingChoices, values
from tiercel.options.names import RIVALS
from tiercel.reporting.reporter import Reporter
from tiercel.resuming import local, unrecorded
from tiercel.resuming.keeping import READING_RULES, TEMPLATE_NAMES, kept_before_a_checkpoint
from tiercel.resuming.kinds import KEPT
from tiercel.resuming.wording import announce, announce_lost

Choices = TypeVar("Choices", bound=TrainingChoices)


@dataclass(frozen=True)
class Resumed(Generic[Choices]):
    options: Choices
    rereads_data: bool = False
    """Whether the run began under other rules for turning records into tokens."""
    facts: dict[str, str] | None = None
    """The `settings` of its manifest. None for a run that starts from the beginning."""
    canary_key: int | None = None


def resume(
    model: str | os.PathLike[str],
    data: Names,
    given: Choices,
    job: _engine.Job | None,
    reporter: Reporter,
) -> Resumed[Choices]:
    """Checks the options once they are complete. All ranks get what the first one finds."""
    is_prepared = _is_prepared(data)
    found: dict[str, Any] = {}
    if not (job and job.rank):
        _finish_saves(given)
        found = _find(os.fspath(model), is_prepared, given, reporter)
        if isinstance(given, Options) and (
            given.canaries or found.get("options", {}).get("canaries")
        ):
            found |= _canary_key(given, reporter)
    if job:
        found = json.loads(job.exchange(json.dumps(found))[0])
    if "source" not in found:
        given.check()
        return Resumed(given, canary_key=found.get("canary_key"))

    taken = _left_open(given, found["options"])
    try:
        parsed: dict[str, Any] = Options.parse(taken).as_dict()
    except UserError as error:
        raise UserError(f"{found['source']} has an option that cannot be read: {error}") from None
    options = replace(given, **parsed)
    arguments = options.template_arg or {}
    if found["date"] and not is_prepared and DATE_ARGUMENT not in arguments:
        options = replace(options, template_arg=arguments | {DATE_ARGUMENT: found["date"]})
    announce(given, options, found["source"], reporter)
    options.check()
    return Resumed(options, found["rereads_data"], found["facts"], found.get("canary_key"))


def _finish_saves(given: TrainingChoices) -> None:
    if given.out is None:
        return
    if isinstance(given, Options):
        outputs.finish_output_save(given.out, overwrites=bool(given.overwrite and not given.resume))
    else:
        outputs.finish_save(given.out)


def _canary_key(given: Options, reporter: Reporter) -> dict[str, Any]:
    run = _engine.find_stored_run(given.for_engine())
    try:
        key = canary_lists.key_of(run.model_files) if run else None
    except canary_lists.LostListError as lost:
        if not given.allow_changes:
            raise UserError(f"{lost} Or go on with new canaries, with --allow-changes.") from None
        reporter.warning(
            "the run's list of canaries is lost, so it goes on with new ones. An audit will "
            "understate their exposure, since the steps so far did not have them"
        )
        return {"canary_key": canary_lists.users_key(), "rereads_data": True}
    return {"canary_key": canary_lists.users_key() if key is None else key}


def _is_prepared(data: Names) -> bool:
    """No option of reading changes a prepared set."""
    paths = [Path(name) for name in ([data] if isinstance(data, str | os.PathLike) else data)]
    return len(paths) == 1 and (
        format_of(paths[0]) == "prepared"
        or os.path.isfile(os.path.expanduser(paths[0] / PREPARED_NAME))
    )


def _find(
    model: str, is_prepared: bool, given: TrainingChoices, reporter: Reporter
) -> dict[str, Any]:
    if given.out is None or not (given.resume or given.resume_from):
        return {}
    if run := _engine.find_stored_run(given.for_engine()):
        source, texts = str(run.source), run.caller_options
    elif not given.resume_from and (texts := kept_before_a_checkpoint(given.out)):
        source = f"the last command for {given.out}"
    else:
        return {}
    kept = _decoded(texts, source)
    is_text = run and not is_prepared and (run.model_files / "tokenizer.json").exists()
    rereads_data = bool(is_text) and kept.get("reading_rules") != READING_RULES
    if run and not kept:
        kept = unrecorded.canary_options(run.model_files)
        if is_text:
            kept |= unrecorded.reading_options(run, hub.find_model(model, Budget(given.memory)))

    stored = _portable(kept, _of_engine(run.options) if run else {})
    here, elsewhere = local.recall(kept.get("local"))
    if run and given.device != "cuda" and local.can_start_ranks_of(run):
        here.setdefault("ranks", run.ranks)
    lost = list(_unless_decided(dict.fromkeys(elsewhere), given.as_dict() | here))
    announce_lost(lost, reporter)
    if "eval_data" in lost:
        stored.pop("eval_every", None)
    return {
        "source": source,
        "options": stored | here,
        "date": kept.get("date"),
        "rereads_data": rereads_data,
        "facts": run and run.facts,
    }


def _portable(kept: Mapping[str, Any], of_engine: dict[str, Any]) -> dict[str, Any]:
    """Only what names no place, whoever wrote the checkpoint."""
    # The engine's values come first, since they include what it chose itself.
    merged = of_engine | _unless_decided(kept, of_engine)
    stored = {name: value for name, value in merged.items() if name in KEPT}
    template = stored.get("chat_template", {})
    if not isinstance(template, dict) and str(template).lower() not in TEMPLATE_NAMES:
        del stored["chat_template"]
    return stored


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


def _left_open(given: TrainingChoices, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out what would contradict the command."""
    taken = _unless_decided(stored, given.as_dict())
    ranks = taken.get("ranks")
    if _engine.find_launch() or (given.grid and math.prod(given.grid) != ranks):
        taken.pop("ranks", None)
    if given.time_limit and str(taken.get("save_every")) == "0":
        del taken["save_every"]
    return taken
