"""Training in memory, beside PyTorch and the matmul ceiling."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks import measurement, process
from benchmarks.bench import MIB, Bench
from benchmarks.engine import describe_cpu, run_in_memory, run_tiercel
from benchmarks.measurement import Turn
from benchmarks.mixed_shapes import GEMMA4_E2B, QWEN3_5_0_8B
from benchmarks.peers.launch import Survey, run_peer, survey
from benchmarks.report import Table, at_least, at_most, gibibytes
from benchmarks.shapes import GPT2_124M, LLAMA_135M, Shape, Work

SMALLEST_SHARE_SHOWN = 0.002
# For Tiercel, PyTorch's own kernels, and the two libraries that PyTorch multiplies with.
HELD_TO_AVX2 = {
    "TIERCEL_MAX_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


@dataclass(frozen=True)
class Goal:
    ceiling_share: float
    speedup: float


@dataclass(frozen=True)
class PeerChoice:
    name: str
    request: dict[str, Any]
    reason: str


def gpt2(bench: Bench) -> list[Table]:
    return _compare_small(bench, GPT2_124M, "In memory", speedup=1)


def llama(bench: Bench) -> list[Table]:
    return _compare_small(bench, LLAMA_135M, "In memory", speedup=1)


def qwen3_5(bench: Bench) -> list[Table]:
    return _compare_released(bench, "Qwen3.5 0.8B", QWEN3_5_0_8B, QWEN3_5_0_8B.layers)


def gemma4(bench: Bench) -> list[Table]:
    # With a fifth layer, PyTorch needs more than a peer's share of 24 GiB.
    return _compare_released(bench, "Gemma 4 E2B", GEMMA4_E2B, layers=4)


def gpt2_on_avx2(bench: Bench) -> list[Table]:
    return _compare_on_avx2(bench, GPT2_124M)


def llama_on_avx2(bench: Bench) -> list[Table]:
    return _compare_on_avx2(bench, LLAMA_135M)


def _compare_on_avx2(bench: Bench, shape: Shape) -> list[Table]:
    with patch.dict(os.environ, HELD_TO_AVX2):
        return _compare_small(bench, shape, "Held to AVX2", speedup=1.25)


def _compare_small(bench: Bench, shape: Shape, title: str, speedup: float) -> list[Table]:
    work = bench.sized(Work(shape, rows=4, row_length=512, steps=3))
    return compare(bench, work, title, Goal(0.8, speedup), _faster_precision)


def _compare_released(bench: Bench, name: str, shape: Shape, layers: int) -> list[Table]:
    """PyTorch nearly fills the machine with these, so it gets the heap that fragments less."""
    work = bench.sized(Work(shape.with_layers(layers), rows=1, row_length=512, steps=2))
    goal = Goal(0.7, 2) if describe_cpu()["native_bf16"] else Goal(0.75, 1.15)
    title = f"{name} with {work.shape.layers} of its {shape.layers} layers"
    return compare(bench, work, title, goal, partial(_faster_precision, lean=True))


def _faster_precision(_bench: Bench, _work: Work, found: Survey, lean: bool = False) -> PeerChoice:
    request = {"precision": found.precision, "lean": lean}
    return PeerChoice(f"PyTorch {found.precision}", request, found.explain_precision())


def compare(
    bench: Bench,
    work: Work,
    title: str,
    goal: Goal,
    choose_peer: Callable[[Bench, Work, Survey], PeerChoice],
) -> list[Table]:
    threads = len(process.usable_cores())
    surveys, ours, theirs = [survey(bench, threads)], [], []
    peer = choose_peer(bench, work, surveys[0])
    for turn in bench.rounds(2):
        if turn > 0:
            surveys.append(survey(bench, threads))
        ours.append(run_in_memory(bench, work))
        theirs.append(run_peer(bench, work, peer.name, "pytorch", **peer.request))

    ceiling, source = max(
        (rate, name) for found in surveys for name, rate in found.matmul_flops[threads].items()
    )
    seconds, peer_seconds = map(measurement.step_seconds, (ours, theirs))
    rows = [
        speed_row(ours)
        | {
            "Share of the ceiling": at_least(
                work.flops / seconds / ceiling, goal.ceiling_share, "{:.0%}"
            ),
            "Speed beside PyTorch": at_least(peer_seconds / seconds, goal.speedup, "{:.2f}x"),
        },
        speed_row(theirs) | {"Share of the ceiling": f"{work.flops / peer_seconds / ceiling:.0%}"},
    ]
    note = f"The ceiling is {ceiling / 1e9:.0f} Gflop/s ({source}). {peer.reason}"
    return [Table(f"{title}: {work}", rows, note), breakdown(ours)]


def long_rows(bench: Bench) -> list[Table]:
    work = bench.sized(Work(LLAMA_135M, rows=1, row_length=4096, steps=3))
    threads = len(process.usable_cores())
    ceiling, turns = 0.0, []
    for _ in bench.rounds(1):
        ceiling = max(ceiling, survey(bench, threads).ceiling(threads))
        turns.append(run_in_memory(bench, work))
    share = work.flops / measurement.step_seconds(turns) / ceiling
    row = speed_row(turns) | {"Share of the ceiling": at_least(share, 0.7, "{:.0%}")}
    note = f"The ceiling is {ceiling / 1e9:.0f} Gflop/s."
    return [Table(f"Long rows: {work}", [row], note), breakdown(turns), _growth(bench, work)]


def _growth(bench: Bench, longest: Work) -> Table:
    """Memory that went by the square of the length would cost twice as much at each doubling."""
    shape = replace(longest.shape, layers=4, vocabulary=2048)
    works = [Work(shape, 1, longest.row_length // part, steps=2) for part in (4, 2, 1)]
    turns = [run_tiercel(bench, work, recompute="none") for work in works]
    slopes = [
        (long.peak_bytes - short.peak_bytes) / (long.work.tokens - short.work.tokens)
        for short, long in pairwise(turns)
    ]
    rows = [
        {"Row": f"{turn.work.tokens:,}", "Peak memory": f"{turn.peak_bytes / MIB:.0f} MiB"}
        for turn in turns
    ]
    for row, slope in zip(rows[1:], slopes, strict=True):
        row["For each added token"] = f"{slope / 1024:.0f} KiB"
    growth = at_most(slopes[1] / max(slopes[0], 1), 1.1, "{:.2f}x")
    return Table(f"Memory by row length: {shape.name}", rows, f"A token's cost grows {growth}.")


def speed_row(turns: list[Turn]) -> dict[str, str]:
    return {
        "Contender": turns[0].contender,
        "Seconds a step": measurement.describe_seconds(turns),
        "Tokens/s": f"{turns[0].work.tokens / measurement.step_seconds(turns):,.0f}",
        "Peak memory": gibibytes(measurement.peak_bytes(turns)),
    }


def breakdown(turns: list[Turn]) -> Table:
    steps = measurement.timed_steps(turns)
    times = {name: median(step.operations[name] for step in steps) for name in steps[0].operations}
    times["waiting"] = measurement.phase_seconds(turns, "waiting")
    total = sum(times.values())
    shown = {name: time for name, time in times.items() if time >= SMALLEST_SHARE_SHOWN * total}
    ranked = sorted(shown.items(), key=lambda item: -item[1])
    rows = []
    for name, seconds in [*ranked, ("the rest", total - sum(shown.values()))]:
        rows.append(
            {"Operation": name, "Seconds": f"{seconds:.3f}", "Share": f"{seconds / total:.1%}"}
        )
        if flops := steps[0].operation_flops.get(name):
            rows[-1]["Gflop/s"] = f"{flops / seconds / 1e9:.0f}"
    return Table(f"Tiercel's step by operation: {turns[0].work}", rows)
