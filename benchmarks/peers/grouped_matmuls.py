"""Times our back end's grouped matmul, in turns with its own dense one."""

import ctypes
import time
from collections.abc import Callable
from itertools import accumulate

import torch

from benchmarks.peers import common
from benchmarks.peers.common import Request
from benchmarks.peers.matmuls import POOL_BYTES, Replay, as_matrices
from benchmarks.step_matmuls import Product


def _ready(replay: Replay, layout: str, counts: list[int], side: int) -> Callable[[], object]:
    """As in a step, weights and results come from memory, and the left operand is fresh."""
    rows, stacked = sum(counts), len(counts) * side
    a = replay.inputs.take(rows, side)
    b = replay.inputs.take(rows if layout == "tn" else stacked, side)
    c = replay.outputs[torch.bfloat16].take(stacked if layout == "tn" else rows, side)
    offsets = (ctypes.c_int32 * (len(counts) + 1))(*accumulate(counts, initial=0))
    operands = as_matrices(a, b, c), *(letter == "t" for letter in layout), offsets, len(counts)
    a.neg_()
    return lambda: replay.library.replay_grouped_matmul(*operands, replay.threads)


def compare(request: Request) -> object:
    """Returns the seconds of each try, by grouping and then by layout."""
    side, threads = request.side, request.threads
    torch.set_num_threads(threads)
    clock = time.thread_time if threads == 1 else time.perf_counter
    replay = Replay(request.library, torch.bfloat16, threads, min(POOL_BYTES, 2048 * side * side))
    seconds: dict[str, dict[str, list[float]]] = {
        name: {layout: [] for layout in request.layouts} for name in ["dense", *request.groupings]
    }
    for _ in range(request.rounds):
        for name, by_layout in seconds.items():
            for layout, times in by_layout.items():
                if name == "dense":
                    rows = request.dense_rows
                    sides = (side, side, rows) if layout == "tn" else (rows, side, side)
                    multiply = replay.ready(Product(name, layout, *sides, count=1))
                else:
                    multiply = _ready(replay, layout, request.groupings[name], side)
                start = clock()
                multiply()
                times.append(clock() - start)
    return seconds


if __name__ == "__main__":
    common.serve(compare)
