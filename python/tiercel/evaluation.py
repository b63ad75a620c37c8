"""`tiercel.eval`: gather the model and the data, and let the engine measure the loss."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from tiercel import _engine, dataset
from tiercel.console.opening import open_display
from tiercel.console.stopping import unwinding_on_signals
from tiercel.eval_result import EvalResult
from tiercel.files import hub
from tiercel.memory.budget import Budget
from tiercel.options.inference import EvalOptions
from tiercel.preparing.work import EVALUATION, Work
from tiercel.ranks.inputs import Inputs
from tiercel.ranks.job import RankReporter, Task, count_ranks, launched
from tiercel.ranks.running import run_prepared
from tiercel.reporting.reporter import Reporter


def evaluate(model: str | os.PathLike[str], data: dataset.Names, **options: object) -> EvalResult:
    """Measures the loss of `model`, a hub name or a folder, on the files `data`.

    The options are those of `tiercel eval`, with underscores: `seq_len=512`, `memory="2GiB"`.
    """
    with unwinding_on_signals(), open_display() as display, launched() as job:
        chosen = EvalOptions.read(options)
        ranks = count_ranks(chosen.ranks, job)
        names = [data] if isinstance(data, str | os.PathLike) else list(data)
        reporter = Reporter(display) if job is None else RankReporter(display, job)

        @contextmanager
        def prepare(budget: Budget) -> Iterator[Inputs]:
            sources = dataset.find_unseen(names)
            source = hub.find_model(os.fspath(model), budget)
            values = chosen.for_engine(model=source.folder, adapter=source.adapter)
            _engine.check_evaluation(values, ranks)
            work = Work(budget, [source], EVALUATION, values, ranks, sources, chosen)
            with work, dataset.token_file(sources, source, chosen, budget, reporter) as tokens:
                _engine.check_evaluation(values | {"tokens": tokens.path}, ranks)
                work.admit_engine(tokens=tokens.path)
                work.fetch_weights()
                yield Inputs(
                    source.folder, tokens.path, source.adapter, ram_file_bytes=budget.file_bytes()
                )

        run_prepared(Task.EVALUATE, job, ranks, prepare, [model, *names], chosen, reporter)
    assert reporter.evaluation is not None
    return reporter.evaluation
