"""Prepares a command's inputs, and runs the engine on them: alone, as a rank, or on local ranks."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from tiercel import _engine
from tiercel.memory.budget import Budget
from tiercel.options.machine import MachineOptions
from tiercel.ranks.inputs import Inputs, shared_inputs
from tiercel.ranks.job import Task, launcher_bytes, run_as_rank, run_engine
from tiercel.reporting.reporter import Reporter


def run_prepared(
    task: Task,
    job: _engine.Job | None,
    ranks: int,
    prepare: Callable[[Budget], AbstractContextManager[Inputs]],
    sources: Sequence[str | os.PathLike[str]],
    options: MachineOptions,
    reporter: Reporter,
    **more: object,
) -> None:
    """`sources` name what `prepare` reads, and `more` goes to the engine beside the options."""
    _engine.use_own_cpus()
    if job is not None:
        with shared_inputs(job, prepare, sources, options.memory) as inputs:
            values = options.for_engine(**vars(inputs), **more, outside_bytes=launcher_bytes())
            run_as_rank(task, job, values, reporter)
        return
    with prepare(Budget(options.memory)) as inputs:
        values = options.for_engine(**vars(inputs), **more)
        if ranks == 1:
            run_engine(task, values, reporter)
        else:
            from tiercel.ranks.local import run_on_local_ranks

            run_on_local_ranks(task, ranks, values, reporter)
