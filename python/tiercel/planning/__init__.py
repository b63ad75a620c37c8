"""`tiercel.plan`: what a run would do, on this machine or on one that a file describes."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from tiercel import _engine, dataset, resuming
from tiercel.console.opening import open_display
from tiercel.console.stopping import unwinding_on_signals
from tiercel.errors import UserError
from tiercel.files import hub, outputs
from tiercel.memory.budget import Budget
from tiercel.options import spelled
from tiercel.options.plan import PlanOptions
from tiercel.preparing.token_rows import choose_token_rows
from tiercel.ranks.job import (
    RankReporter,
    Task,
    count_ranks,
    is_first_process,
    launched,
    launcher_bytes,
    run_as_rank,
)
from tiercel.reporting.reporter import Reporter


def plan(
    model: str | os.PathLike[str], data: dataset.Names = (), **options: object
) -> dict[str, Any]:
    """Plans the run that `tiercel.train` would make, and returns what `tiercel plan --json` prints.

    It needs the model's config.json alone. `data` only sets the number of steps and the default
    row length. `cluster="alps"` predicts for another machine, and `html="plan.html"` writes a page.
    Raises UserError if the job cannot run, with what would make it fit.
    """
    with unwinding_on_signals(), open_display() as display, launched() as job:
        reporter = Reporter(display) if job is None else RankReporter(display, job)
        data = data if isinstance(data, str | os.PathLike) else list(data)
        chosen = resuming.resume(model, data, PlanOptions.parse(options), job, reporter).options
        if chosen.html is not None:
            _check_page(chosen.html, data, chosen)
        if chosen.cluster is None:
            text = _plan_here(os.fspath(model), data, chosen, reporter, job)
        else:
            text = _plan_for(chosen.cluster, os.fspath(model), data, chosen, reporter)
    result: dict[str, Any] = json.loads(text)
    charts = result.pop("charts")
    if chosen.html is not None and is_first_process():
        _write_page(chosen.html, os.fspath(model), result, charts)
    return result


def _plan_here(
    model: str,
    data: dataset.Names,
    chosen: PlanOptions,
    reporter: Reporter,
    job: _engine.Job | None,
) -> str:
    """Real ranks measure the machine, so that they share it as they will in the run."""
    if job is None and (chosen.ranks or 1) > (most := max(64, 2 * _engine.usable_cores())):
        raise UserError(
            f"plan starts real ranks to measure this machine, at most {most}. To predict for "
            f"{chosen.ranks} ranks, add --cluster with a name such as perlmutter, or a file."
        )
    ranks = count_ranks(chosen.ranks, job)
    with _engine_values(model, data, chosen, reporter) as values:
        if job is None and ranks == 1:
            return _engine.plan(values, reporter.warning)
        if job is not None:
            run_as_rank(Task.PLAN, job, values | {"outside_bytes": launcher_bytes()}, reporter)
        else:
            from tiercel.ranks.local import run_on_local_ranks

            run_on_local_ranks(Task.PLAN, ranks, values, reporter)
    return reporter.plan_json


def _plan_for(
    name: Path, model: str, data: dataset.Names, chosen: PlanOptions, reporter: Reporter
) -> str:
    from tiercel.planning.cluster_file import read_cluster

    cluster = read_cluster(name)
    for option in ("offload", "threads"):
        if getattr(chosen, option) is not None:
            reporter.warning(f"{spelled(option)} has no effect: the cluster's file decides that")
    ranks = chosen.ranks
    if ranks is None:
        ranks = min(math.prod(chosen.grid), 2**30) if chosen.grid else cluster["ranks_per_node"]
    most = cluster["nodes"] * cluster["ranks_per_node"]
    if ranks > most and cluster["network_bandwidth"]:
        reporter.warning(f"{cluster['name']} has room for {most:,}, not {ranks:,} ranks")
    with _engine_values(model, data, chosen, reporter) as values:
        return _engine.plan_for_cluster(values, cluster, ranks)


@contextmanager
def _engine_values(
    model: str, data: dataset.Names, chosen: PlanOptions, reporter: Reporter
) -> Iterator[dict[str, object]]:
    budget = Budget(None)
    sources = dataset.find_splits(data, chosen)[0] if data else []
    source = hub.find_model(model, budget)
    values = chosen.for_engine(model=source.folder, adapter=source.adapter)
    if not sources:
        if chosen.epochs is not None:
            reporter.warning("--epochs has no effect without DATA, so the plan is for 1,000 steps")
        yield values
        return
    if chosen.canaries:
        reporter.warning("the plan's steps leave out the few records that --canaries adds")
    with dataset.token_file(sources, source, chosen, budget, reporter) as tokens:
        if chosen.lora is not None:
            values["token_rows"] = choose_token_rows(tokens, budget, reporter, has_weights=False)
        yield values | {"tokens": tokens.path}


def _check_page(file: Path, data: dataset.Names, chosen: PlanOptions) -> None:
    from tiercel.planning.page import OPENING

    if file.exists() and not (file.is_file() or file.is_dir()):  # A pipe or a terminal.
        return
    sources, held_out = dataset.find_splits(data, chosen) if data else ([], [])
    inputs = chain(
        *(each.files for each in sources + held_out), [chosen.chat_template, chosen.cluster]
    )
    outputs.check({file: OPENING}, "--html", inputs, bool(chosen.overwrite))


def _write_page(file: Path, model: str, result: dict[str, Any], charts: dict[str, Any]) -> None:
    from tiercel.planning.page import render

    try:
        file.write_text(render(model, result, charts), encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {file}: {error.strerror}. Check --html.") from None
