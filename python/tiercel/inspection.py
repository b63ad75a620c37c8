"""`tiercel.data`: what training would make of the data, and a prepared set of it."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from tiercel import _engine, dataset
from tiercel.console.opening import open_display
from tiercel.console.stopping import unwinding_on_signals
from tiercel.dataset.sources import PREPARED_NAME
from tiercel.dataset.text_stream import TextStream
from tiercel.dataset.tokenizer import ModelTokenizer, find_tokenizer
from tiercel.errors import UserError
from tiercel.files import hub, outputs, scratch
from tiercel.memory.budget import Budget
from tiercel.options.base import OptionSet, python_option
from tiercel.options.data import DataOptions
from tiercel.options.goldfish import GoldfishOptions
from tiercel.options.machine import MACHINE
from tiercel.options.values import flag, path, size, whole_number
from tiercel.preparing.work import Work
from tiercel.reporting.reporter import Reporter

REPORT = "the report"


@dataclass(frozen=True, kw_only=True)
class ReportOptions(OptionSet):
    show: int | None = python_option(
        REPORT, whole_number, "N", "records to show, with their targets (0)"
    )
    seq_len: int | None = python_option(
        REPORT, whole_number, "L", "tokens in a row (from the data)"
    )
    out: Path | None = python_option(
        REPORT, path, "DIR", "write a prepared set, to be given as DATA"
    )
    overwrite: bool | None = python_option(REPORT, flag, "", "replace a set that DIR already holds")


@dataclass(frozen=True, kw_only=True)
class InspectOptions(GoldfishOptions, DataOptions, ReportOptions):
    """The options of `tiercel data`."""

    memory: int | None = python_option(
        MACHINE, size, "SIZE", "cap on resident memory (what is free)"
    )
    threads: int | None = python_option(MACHINE, whole_number, "N", "that tokenize (all cores)")


def data(model: str | os.PathLike[str], data: dataset.Names, **options: object) -> dict[str, Any]:
    """Reads `data` as training `model` would, and returns what `tiercel data --json` prints.

    The options are those of `tiercel data`, with underscores: `show=3`, `out="prepared"`,
    `columns={"text": "body"}`, `template_arg={"enable_thinking": False}`, `mix=[3, 1]`.
    """
    with unwinding_on_signals(), open_display() as display:
        chosen = InspectOptions.read(options)
        goldfish = _engine.resolve_goldfish(chosen.goldfish, chosen.goldfish_context)
        sources = dataset.find_sources(data, chosen.mix)
        if chosen.out is not None:
            if goldfish is not None:
                raise UserError(
                    "a prepared set does not hold --goldfish, so a run on it would learn every "
                    "token. Prepare it without, and give --goldfish to `train`."
                )
            _check_out(outputs.finish_save(chosen.out), bool(chosen.overwrite), sources)
        budget = Budget(chosen.memory)
        source = hub.find_model(os.fspath(model), budget)
        reporter = Reporter(display)
        with (
            Work(budget, [source], sources=sources, options=chosen, token_folder=chosen.out),
            dataset.token_file(sources, source, chosen, budget, reporter, chosen.out) as tokens,
        ):
            survey = _engine.survey_data(tokens.path, source.folder, chosen.seq_len, goldfish)
            facts = _facts(survey, tokens)
            if goldfish is not None:
                facts["goldfish_tokens"] = survey.goldfish_dropped
                facts["goldfish_rows"] = survey.emptied_rows
            if chosen.show:
                examples = _examples(tokens, chosen.show, survey.seq_len, goldfish, budget)
                facts["examples"] = list(examples)
            if chosen.out is not None:
                _save(tokens.path, chosen.out)
                facts["out"] = str(chosen.out)
        if facts["target_tokens"] == 0 and survey.lost_targets == 0:
            reporter.warning("no token is a target, so there is nothing to train on.")
        elif survey.loses_many_targets and not chosen.allow_truncation:
            remedy = "a longer --seq-len" if chosen.seq_len else "shorter records"
            reporter.warning(f"training on this needs {remedy}, or --allow-truncation.")
    return facts


def _facts(survey: _engine.DataSurvey, tokens: dataset.Tokens) -> dict[str, Any]:
    filled = [power for power, records in enumerate(survey.lengths) if records]
    return {
        "records": survey.records,
        "tokens": survey.tokens,
        "target_tokens": survey.targets - survey.goldfish_dropped,
        "truncated": survey.truncated,
        "lost_target_tokens": survey.lost_targets,
        "dropped": survey.dropped,
        "skipped": tokens.notes.skipped,
        "kinds": tokens.notes.kinds,
        "unread_columns": tokens.notes.unread,
        "longest": survey.longest,
        "seq_len": survey.seq_len,
        "sources": [{"rows": rows, "epoch_rows": epoch} for rows, epoch in survey.parts],
        "lengths": [
            {"up_to": 2**power, "records": survey.lengths[power]}
            for power in range(min(filled, default=0), max(filled, default=-1) + 1)
        ],
    }


def _examples(
    tokens: dataset.Tokens,
    count: int,
    row_length: int,
    goldfish: _engine.Goldfish | None,
    budget: Budget,
) -> Iterator[dict[str, Any]]:
    """The first records, each as far as it goes in one row."""
    tokenizer = find_tokenizer(tokens.model, budget)
    file = _engine.TokenFile(tokens.path)
    names = tokens.notes.files
    for document in map(file.document, range(file.header.documents)):
        if document.record >= count:
            return
        ids, labels = file.read_start(document, row_length, goldfish)
        _, all_labels = file.read_start(document, row_length)
        yield {
            "file": names.get(document.file) or str(tokens.path),
            "line": document.line or None,
            "tokens": document.tokens,
            "truncated": document.whole and document.tokens > row_length,
            "input_ids": ids,
            "labels": [-100 if label < 0 else label for label in labels],
            "stretches": list(_stretches(ids, labels, all_labels, tokenizer)),
        }


def _stretches(
    ids: list[int], labels: list[int], all_labels: list[int], tokenizer: ModelTokenizer | None
) -> Iterator[dict[str, Any]]:
    def decode(some: list[int]) -> str:
        if tokenizer is None:
            return "".join(f" {token}" for token in some)
        return str(tokenizer.library.decode(some, skip_special_tokens=False))

    stream = TextStream(decode, [])
    pieces = list(map(stream.add, ids))  # A character of several tokens comes with the last.
    if pieces:
        pieces[-1] += stream.finish()
    kinds = (
        (label >= 0, label != before) for label, before in zip(labels, all_labels, strict=True)
    )
    for (is_target, is_dropped), run in groupby(zip(kinds, pieces, strict=True), itemgetter(0)):
        stretch = {"text": "".join(piece for _, piece in run), "target": is_target}
        yield stretch | ({"goldfish": True} if is_dropped else {})


def _check_out(out: Path, overwrite: bool, sources: list[dataset.Source]) -> None:
    if os.path.isfile(out):
        raise UserError(f"--out {out} is a file. Name a folder instead.")
    replaced = _engine.OutputFiles()
    replaced.add_replaceable(out / PREPARED_NAME, "--out")
    outputs.spare(replaced, (file for source in sources for file in source.files))
    names = {file.name for file in out.glob("[!.]*")}
    if names - {PREPARED_NAME} and PREPARED_NAME not in names:
        raise UserError(
            f"{out} has other files, which a prepared set would hide. Name a new folder."
        )
    if names and not overwrite:
        raise UserError(
            f"{out} already holds a prepared set. Choose another --out, or replace it with "
            "--overwrite."
        )


def _save(tokens: Path, out: Path) -> None:
    try:
        if tokens.name.startswith(scratch.TOKEN_FILE_PREFIX):
            with tokens.open("rb") as written:
                os.fsync(written.fileno())
            tokens.replace(out / PREPARED_NAME)
            return
        with scratch.token_file(out) as copy:
            _save(shutil.copyfile(tokens, copy), out)
    except OSError as error:
        raise UserError(f"cannot write in {out}: {error.strerror}. Choose another --out.") from None
