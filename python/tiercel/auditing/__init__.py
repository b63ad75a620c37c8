"""`tiercel.audit`: gather the models and the data, and publish what the engine finds."""

import json
import os
from contextlib import ExitStack
from functools import partial
from typing import Any

from tiercel import _engine, dataset
from tiercel.auditing import outputs, page
from tiercel.auditing.quotes import text_of, to_text
from tiercel.console.opening import open_display
from tiercel.console.stopping import unwinding_on_signals
from tiercel.dataset.settings import ids_in
from tiercel.dataset.tokenizer import ModelTokenizer, find_tokenizer
from tiercel.errors import UserError
from tiercel.files import canary_lists, hub, scratch
from tiercel.memory.budget import Budget
from tiercel.options.audit import AuditOptions
from tiercel.preparing.work import AUDIT, Work
from tiercel.reporting.inference import InferenceReporter
from tiercel.reporting.reporter import Reporter


def audit(model: str | os.PathLike[str], data: dataset.Names, **options: object) -> dict[str, Any]:
    """Measures what `model` has memorized of the files `data`, and returns audit.json's content.

    The options are those of `tiercel audit`, with underscores: `out="audit"`,
    `control="unseen.jsonl"`, `base="openai-community/gpt2"`. With `max_extracted`, the result's
    `passed` says whether the model is within that limit.
    """
    with unwinding_on_signals(), open_display() as display, ExitStack() as cleanup:
        chosen = AuditOptions.read(options)
        if (launch := _engine.find_launch()) and (launch.tasks > 1 or launch.task > 0):
            raise UserError(f"an audit runs in one process. Start it without {launch.launcher}.")
        sets = {"data": dataset.find_sources(data)}
        if chosen.control:
            sets["control"] = dataset.find_unseen(chosen.control, is_secondary=True)
        read = (file for sources in sets.values() for each in sources for file in each.files)
        drafts = cleanup.enter_context(outputs.drafted(chosen.out, read))
        budget, reporter = Budget(chosen.memory), Reporter(display)
        source = hub.find_model(os.fspath(model), budget)
        base = hub.find_model(os.fspath(chosen.base), budget) if chosen.base else None
        values = chosen.for_engine(
            model=source.folder,
            adapter=source.adapter,
            base=base and base.folder,
            base_adapter=base and base.adapter,
            canary_file=canary_lists.for_audit(
                chosen.canary_file, source.adapter or source.folder, reporter.warning
            ),
            listing=drafts.listing,
            scratch=cleanup.enter_context(scratch.token_file(dataset.token_folder(chosen.out))),
        )
        _engine.check_audit(values)
        models = [source, base] if base else [source]
        all_sources = [each for sources in sets.values() for each in sources]
        work = cleanup.enter_context(
            Work(budget, models, AUDIT, values, 1, all_sources, chosen, out=chosen.out)
        )
        if base:
            _require_same_tokens(source, base, budget)

        stop_ids, records = [], 0
        for name, sources in sets.items():
            tokens = cleanup.enter_context(
                dataset.token_file(sources, source, chosen, budget, reporter, label=name.title())
            )
            values[f"{name}_tokens"] = tokens.path
            values[f"{name}_files"] = list(map(_in_utf8, tokens.notes.files))
            stop_ids += ids_in(tokens.notes.stop_ids)
            records += _engine.TokenFile(tokens.path).header.documents
        tokenizer = find_tokenizer(source, budget)
        values |= _about_text(tokenizer, stop_ids)
        work.admit_engine(longest_prompt=0, records=records, **values)
        values["fetch_weights"] = work.fetch_weights
        values["ram_file_bytes"] = work.ram_file_bytes(records)
        found: dict[str, Any] = json.loads(_engine.audit(values, AuditReporter(reporter)))

        found["model"] = _in_utf8(os.fspath(model))
        found["base"] = chosen.base and _in_utf8(chosen.base)
        quotes = [to_text(record.pop("quote"), tokenizer) for record in found["worst"]]
        drafts.publish(found, page.render(found, quotes))
    return found


class AuditReporter(InferenceReporter):
    def note(self, message: str) -> None:
        self._reporter.note(message)

    def progress(self, phase: str, fraction: float) -> None:
        super().progress("decoding" if phase == "generating" else phase, fraction)


def _require_same_tokens(source: hub.ModelSource, base: hub.ModelSource, budget: Budget) -> None:
    """Without both tokenizers, all that can be compared is how many tokens there are."""
    models = (source, base)
    digests = [(each := find_tokenizer(model, budget)) and each.digest for model in models]
    sizes = [_engine.vocabulary_size(model.folder) for model in models]
    if len(set(digests if all(digests) else sizes)) > 1:
        raise UserError(
            f"--base {base.name} has another tokenizer than the audited model, so their scores "
            "cannot be compared. Give the model that it was fine-tuned from, or audit each alone."
        )


def _about_text(tokenizer: ModelTokenizer | None, stop_ids: list[int]) -> dict[str, object]:
    about: dict[str, object] = {"stop_ids": stop_ids, "text_of": partial(text_of, tokenizer)}
    if tokenizer is not None:
        about |= {"tokenizer": tokenizer.digest, "start_tokens": len(tokenizer.before)}
    return about


def _in_utf8(name: object) -> str:
    return str(name).encode(errors="backslashreplace").decode()
