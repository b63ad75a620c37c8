"""Times a step's matmuls on our back end, in turns with the libraries' large products."""

import ctypes
import json
import math
import mmap
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import process
from benchmarks.peers import common
from benchmarks.peers.common import Request
from benchmarks.step_matmuls import Product

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# More than a cache holds, so that an operand has left it when its place is used again.
POOL_BYTES = 512 * 2**20
PAGE_BYTES = 4096


class Pool:
    """Hands out matrices of random values in huge pages, as a run's arena has."""

    def __init__(self, dtype: Any, size_bytes: int) -> None:
        pages = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
        self._values = torch.frombuffer(pages, dtype=dtype)
        self._values.view(-1, 2**16).copy_(torch.randn(2**16))
        self._used = 0

    def take(self, rows: int, cols: int) -> Any:
        if self._used + rows * cols > len(self._values):
            self._used = 0
        matrix = self._values[self._used : self._used + rows * cols].view(rows, cols)
        self._used += math.ceil(rows * cols / PAGE_BYTES) * PAGE_BYTES
        return matrix


def _fields(matrix: Any) -> list[int]:
    """A Matrix of benchmarks/ceiling/replay.cpp."""
    if matrix is None:
        return [0] * 5
    return [matrix.data_ptr(), matrix.dtype == torch.bfloat16, *matrix.shape, matrix.stride(0)]


def as_matrices(*matrices: Any) -> Any:
    fields = [field for matrix in matrices for field in _fields(matrix)]
    return (ctypes.c_int64 * len(fields))(*fields)


class Replay:
    def __init__(self, library: str, dtype: Any, threads: int, pool_bytes: int) -> None:
        self.library = ctypes.CDLL(library)
        self._dtype, self.threads = dtype, threads
        self.inputs = Pool(dtype, pool_bytes)
        self.outputs = {kind: Pool(kind, pool_bytes // 2) for kind in {dtype, torch.float32}}

    def ready(self, product: Product) -> Callable[[], object]:
        """Weights, saved activations and results come from memory. The left operand is fresh."""
        transposed = [letter == "t" for letter in product.layout]
        a, b = (
            self.inputs.take(*(sides[::-1] if turned else sides))
            for sides, turned in zip(
                [(product.rows, product.depth), (product.depth, product.cols)],
                transposed,
                strict=True,
            )
        )
        c = self.outputs[torch.float32 if product.in_fp32 else self._dtype].take(
            product.rows, product.cols
        )
        bias = torch.ones(1, product.cols) if product.has_bias else None
        matrices = a, b, c, bias, c if product.adds else None
        fields = as_matrices(*matrices)
        a.neg_()
        return lambda: (self.library.replay_matmul(fields, *transposed, self.threads), matrices)


def compare(request: Request) -> object:
    threads, side = request.threads, request.side
    torch.set_num_threads(threads)
    # One thread's own clock stands still while other programs have its core.
    clock = time.thread_time if threads == 1 else time.perf_counter

    def seconds_of(action: Callable[[], object]) -> float:
        start = clock()
        action()
        return clock() - start

    pool_bytes = min(POOL_BYTES, 256 * side * side)
    replay = Replay(request.library, DTYPES[request.precision], threads, pool_bytes)
    ceiling_dtype = DTYPES[request.ceiling_precision]
    left, right, result = Pool(ceiling_dtype, 16 * side * side).take(3 * side, side).split(side)
    steps = [[Product(**fields) for fields in step] for step in request.steps]
    seconds: list[list[list[float]]] = [[[] for _ in step] for step in steps]
    rates = defaultdict(list)
    for _ in range(request.rounds):
        for step, step_seconds in zip(steps, seconds, strict=True):
            for product, times in zip(step, step_seconds, strict=True):
                times.append(seconds_of(replay.ready(product)))
        for layout, other in ("nn", right), ("nt", right.T):
            taken = seconds_of(partial(torch.mm, left, other, out=result))
            rates[f"PyTorch {layout}"].append(2 * side**3 / taken)
        # Two tries, since the first in a new process pays for fresh pages.
        command = [request.onednn, side, request.ceiling_precision, 2]
        answer = json.loads(process.output_of(command, {"OMP_NUM_THREADS": str(threads)}))
        rates["oneDNN"].append(answer[f"oneDNN {request.ceiling_precision}"])
    return {"seconds": seconds, "rates": rates}


if __name__ == "__main__":
    common.serve(compare)
