"""The side of `launch.call` that runs in a peer's process, and the loop that times its steps."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from benchmarks import process

LEARNING_RATE = 1e-4
CLIP_NORM = 1.0

Request = SimpleNamespace
Stepper = Callable[[Any], Iterator[str]]
"""Trains on a batch, and yields the name of each phase as it ends."""


def serve(answer: Callable[[Request], object]) -> None:
    request = Request(**json.loads(sys.argv[1]))
    (Path(request.folder) / f"answer{request.rank}").write_text(json.dumps(answer(request)))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def join_ranks(request: Request) -> None:
    meeting = (Path(request.folder) / "rendezvous").as_uri()
    torch.distributed.init_process_group(
        "gloo", init_method=meeting, rank=request.rank, world_size=request.ranks
    )


def random_model(request: Request, attention: str = "sdpa") -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(request.model, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(
        config,
        attn_implementation=attention,
        experts_implementation=getattr(request, "experts", None),
    )
    return model.train()


def read_rows(request: Request) -> Any:
    lines = Path(request.data).read_text().splitlines()
    return torch.tensor([json.loads(line)["input_ids"] for line in lines])


def time_steps(request: Request, step: Stepper, rows: Any = None) -> dict[str, object]:
    steps, storage = [], []
    for batch in (read_rows(request) if rows is None else rows).split(request.rows):
        phases = {}
        start = time.perf_counter()
        for phase in step(batch.chunk(request.ranks)[request.rank]):
            end = time.perf_counter()
            phases[phase], start = end - start, end
        steps.append(phases)
        storage.append(process.storage_bytes(os.getpid()))
    return {
        "steps": steps,
        "peak_bytes": process.peak_resident_bytes(os.getpid()),
        "kernel_bytes_per_step": (storage[-1] - storage[0]) / (len(storage) - 1),
    }
