"""Prepares the model and the data once for all the ranks that can see the result."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiercel import _engine
from tiercel.memory.budget import Budget
from tiercel.ranks.activity import transfers_as_progress
from tiercel.ranks.job import launcher_bytes


@dataclass(frozen=True)
class Inputs:
    """What the engine reads: a Hugging Face folder, a token file, and maybe a peft folder."""

    model: Path
    tokens: Path
    adapter: Path | None = None
    model_files: dict[str, str] | None = None
    """Texts by file name, which the trained model gets in place of those of `model`."""
    eval_tokens: Path | None = None
    caller_options: dict[str, str] | None = None
    """What checkpoints keep for `--resume`. Only the first rank needs it."""
    token_rows: list[int] | None = None
    """The ids whose rows of the embedding and the head are trained beside an adapter."""
    ram_file_bytes: int | None = None
    """What the files that were made for the run take of this host's memory."""


@contextmanager
def shared_inputs(
    job: _engine.Job,
    prepare: Callable[[Budget], AbstractContextManager[Inputs]],
    sources: Sequence[str | os.PathLike[str]],
    memory: int | None,
) -> Iterator[Inputs]:
    """The first rank prepares. Then one rank does so on each host that cannot see its files.

    Ranks that were given other `sources` prepare those, so that the engine can compare them.
    """
    job.enter_stage("preparing the model and the data")
    names = [os.path.abspath(name) if os.path.exists(name) else os.fspath(name) for name in sources]
    all_names = _exchange(job, names)
    alike = [rank for rank, other in enumerate(all_names) if other == names]
    resident = _exchange(job, _engine.resident_bytes())
    others = launcher_bytes() + sum(resident[rank] for rank in job.host_ranks if rank != job.rank)
    budget = Budget(memory, others, len(job.host_ranks))

    with ExitStack() as cleanup:
        own: list[Inputs] = []

        def offers(preparing: bool) -> list[Any]:
            if preparing:
                with transfers_as_progress():
                    own.append(cleanup.enter_context(prepare(budget)))
            return _exchange(job, _describe(own[0]) if preparing else None)

        offer = offers(job.rank == 0)[0]
        usable = job.rank == 0 or (0 in alike and _describe(_inputs_of(offer)) == offer)
        served = _exchange(job, usable)
        waiting = [rank for rank in job.host_ranks if rank in alike and not served[rank]]
        host_offers = offers(not usable and job.rank == waiting[0])
        yield own[0] if own else _inputs_of(offer if usable else host_offers[waiting[0]])


def _describe(inputs: Inputs) -> dict[str, object]:
    """Enough to tell whether another host has the same files at these paths."""
    paths = {name: path.absolute() for name, path in vars(inputs).items() if isinstance(path, Path)}
    weights = [file for path in paths.values() for file in sorted(path.glob("*.safetensors"))]
    files = [*paths.values(), inputs.model / "config.json", *weights]
    sizes = [os.path.getsize(file) for file in files if os.path.isfile(file)]
    names = {name: str(path) for name, path in paths.items()}
    return {"paths": names, "sizes": sizes, "token_rows": inputs.token_rows}


def _inputs_of(offer: dict[str, Any]) -> Inputs:
    paths: dict[str, Any] = {name: Path(path) for name, path in offer["paths"].items()}
    return Inputs(**paths, token_rows=offer["token_rows"])


def _exchange(job: _engine.Job, value: object) -> list[Any]:
    return [json.loads(text) for text in job.exchange(json.dumps(value))]
