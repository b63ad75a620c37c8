"""`tiercel.train`: gather the model and the data, then hand over to the engine."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from tiercel import _engine, dataset, resuming
from tiercel.console.opening import open_display
from tiercel.console.stopping import handling_signals
from tiercel.dataset.saved_tokenizer import with_tokenizer_as_used
from tiercel.files import hub, outputs
from tiercel.memory.budget import Budget
from tiercel.options import Options
from tiercel.preparing import canaries
from tiercel.preparing.deadline import find_deadline
from tiercel.preparing.token_rows import choose_token_rows, stored_token_rows
from tiercel.preparing.work import TRAINING, Work
from tiercel.ranks.inputs import Inputs
from tiercel.ranks.job import RankReporter, Task, count_ranks, launched
from tiercel.ranks.running import run_prepared
from tiercel.reporting.reporter import Reporter
from tiercel.s3.expiry import before_credentials_expire

AnyPath = str | os.PathLike[str]


@dataclass(frozen=True)
class TrainResult:
    out: Path
    steps: int
    loss: float
    """Of the last step."""
    had_finished: bool = False
    """Whether the run was resumed with nothing left to do."""
    eval_loss: float | None = None
    """On the held-out data, if there is any and this call took the last step."""
    router_loss: float | None = None
    """Of the last step that this call took, like the next two. None without experts."""
    busiest_expert: float | None = None
    unused_experts: float | None = None


def train(model: AnyPath, data: AnyPath | Iterable[AnyPath], **options: object) -> TrainResult:
    """Trains `model`, a hub name or a folder, on the files `data`, and saves it in `out`.

    The options are those of `tiercel train`, with underscores: `out="tuned"`, `seq_len=512`,
    `memory="2GiB"`, `no_shuffle=True`, `offload=["/mnt/a", "s3://b/c"]`, `betas=(0.9, 0.95)`.
    With `resume=True`, those that are left out or None are the checkpoint's.
    Raises UserError before the first step, and RunError after it. When a signal or the time limit
    stops the run, it saves a checkpoint and raises Paused, or for Ctrl-C KeyboardInterrupt.
    """
    with handling_signals() as stops, open_display() as display, launched() as job:
        files = [Path(name) for name in ([data] if isinstance(data, str | os.PathLike) else data)]
        reporter = Reporter(display, stops) if job is None else RankReporter(display, job, stops)
        resumed = resuming.resume(model, files, Options.parse(options), job, reporter)
        chosen = resumed.options
        stops.wants_checkpoint = chosen.save_every != 0
        more = {
            "base_name": os.path.expanduser(model),
            "deadline": before_credentials_expire(find_deadline(chosen), chosen, reporter.warning),
            "rereads_data": resumed.rereads_data,
        }
        if chosen.canaries:  # Planting them sets the held-out share apart.
            more["holdout"] = None
        ranks = count_ranks(chosen.ranks, job)
        prepared = partial(
            prepare,
            os.fspath(model),
            files,
            chosen,
            reporter,
            ranks,
            resumed_facts=resumed.facts,
            canary_key=resumed.canary_key,
        )
        sources: list[AnyPath] = [model, *files, *(chosen.eval_data or [])]
        run_prepared(Task.TRAIN, job, ranks, prepared, sources, chosen, reporter, **more)
        resuming.forget(chosen.out)
    stops.pass_on(reporter.ending)
    eval_loss = reporter.evaluation.loss if reporter.evaluation else None
    return TrainResult(
        chosen.out,
        reporter.step,
        reporter.loss,
        reporter.ending.had_finished,
        eval_loss,
        **reporter.routers,
    )


@contextmanager
def prepare(
    model: str,
    files: list[Path],
    options: Options,
    reporter: Reporter,
    ranks: int,
    budget: Budget,
    resumed_facts: dict[str, str] | None = None,
    canary_key: int | None = None,
) -> Iterator[Inputs]:
    """Checks, tokenizes and downloads, the quickest first. The token files go at the end."""
    sources, held_out = dataset.find_splits(files, options)
    source = hub.find_model(model, budget)
    values = options.for_engine(model=source.folder, adapter=source.adapter)
    read = chain(*(each.files for each in sources + held_out), [options.chat_template])
    outputs.check_run(values, options.out, ranks, read)
    folder = dataset.token_folder(options.out)
    work = Work(
        budget,
        [source],
        TRAINING,
        values,
        ranks,
        sources + held_out,
        options,
        folder,
        out=options.out,
    )
    with work, ExitStack() as cleanup:

        def tokenize(sources: list[dataset.Source], label: str) -> dataset.Tokens:
            return cleanup.enter_context(
                dataset.token_file(sources, source, options, budget, reporter, folder, label)
            )

        # The held-out data is the smaller, and so the quicker to refuse.
        eval_tokens = tokenize(held_out, "Held out").path if held_out else None
        tokens = tokenize(sources, "Data")
        model_files = tokens.model_files()
        if tokens.notes.vocabulary:
            model_files = with_tokenizer_as_used(model_files, source, budget)
        inputs = Inputs(source.folder, tokens.path, source.adapter, model_files, eval_tokens)
        _engine.check_training_data(options.for_engine(**vars(inputs)), ranks)
        if options.canaries:
            inputs = cleanup.enter_context(
                canaries.planted(inputs, source, options, budget, reporter, canary_key)
            )
        work.admit_engine(tokens=tokens.path, eval_tokens=eval_tokens)
        work.fetch_weights()
        inputs = replace(inputs, ram_file_bytes=budget.file_bytes())
        if resumed_facts is not None:
            inputs = replace(inputs, token_rows=stored_token_rows(resumed_facts))
        elif options.lora is not None and not options.from_scratch:
            inputs = replace(inputs, token_rows=choose_token_rows(tokens, budget, reporter))
        yield replace(inputs, caller_options=resuming.keep(options, source, tokens.notes.date))
