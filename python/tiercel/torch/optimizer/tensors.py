"""Reaching the values of PyTorch's tensors: sharded, split or strided ones, and a GPU's."""

import sys
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.utils.dlpack import to_dlpack

from tiercel.torch.parallel.split_tensor import SplitTensor


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor. That module is slow to import, and without it there are none."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's values."""
    if isinstance(tensor, SplitTensor):
        return tensor.part.detach()
    with torch.no_grad():
        return (tensor.to_local() if is_sharded(tensor) else tensor).detach()


def local_for(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The values that go with this rank's of `parameter`. Either may be split or whole."""
    if isinstance(parameter, SplitTensor):
        return parameter.part_in(tensor)
    return tensor.whole() if isinstance(tensor, SplitTensor) else local(tensor)


def local_gradient(parameter: torch.Tensor) -> torch.Tensor:
    gradient = parameter.grad
    if is_sharded(gradient) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)  # Partial sums, say.
    return local_for(parameter, gradient)


def placed_like(parameter: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    """The tensor of which `shard` is this rank's values, divided among ranks as `parameter` is."""
    if isinstance(parameter, SplitTensor):
        return parameter.like(shard)
    if not is_sharded(parameter):
        return shard
    # `DTensor.from_local` would move the shard to the mesh's device.
    spec = parameter._spec
    spec = replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=shard.dtype))
    return sys.modules["torch.distributed.tensor"].DTensor(shard, spec, requires_grad=False)


def is_at_hand(tensor: torch.Tensor) -> bool:
    """Whether the engine can work on it where it is."""
    plain = type(tensor) is torch.Tensor and not tensor.is_neg()
    return plain and tensor.is_cpu and tensor.is_contiguous()


def capsule(tensor: torch.Tensor) -> object:
    """A flat view for the engine."""
    return to_dlpack(tensor.view(-1))


def capsules_if_at_hand(
    weights: torch.Tensor, gradient: torch.Tensor
) -> tuple[object, object] | None:
    if is_at_hand(weights) and is_at_hand(gradient):
        return capsule(weights), capsule(gradient)
    return None


def _blocks(tensor: torch.Tensor, begin: int, end: int) -> Iterator[torch.Tensor]:
    """A few views that hold the values from `begin` to `end`, counted row by row."""
    if tensor.dim() <= 1 or tensor.is_contiguous():
        yield tensor.view(-1)[begin:end]
        return
    row_size = tensor.numel() // len(tensor)
    while begin < end:
        row, offset = divmod(begin, row_size)
        if offset == 0 and (rows := (end - begin) // row_size):
            yield tensor[row : row + rows]
            begin += rows * row_size
        else:
            count = min(end - begin, row_size - offset)
            yield from _blocks(tensor[row], offset, offset + count)
            begin += count


def _beside(
    tensor: torch.Tensor, begin: int, run: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    done = 0
    for block in _blocks(tensor, begin, begin + len(run)):
        yield block, run[done : done + block.numel()].view(block.shape)
        done += block.numel()


def read_run(tensor: torch.Tensor, begin: int, run: torch.Tensor) -> torch.Tensor:
    """Fills the flat `run` with the values from `begin` on, and returns it."""
    for block, part in _beside(tensor, begin, run):
        part.copy_(block)
    return run


class Stager:
    """Carries runs of weights and gradients through two buffers, for one step."""

    def __init__(self, pairs: list[tuple[torch.Tensor, torch.Tensor]], values: int) -> None:
        self._pairs = pairs
        staged = [pair for pair in pairs if not all(map(is_at_hand, pair))]
        # PyTorch keeps pinned memory for the next step.
        pinned = any(weights.is_cuda or weights.is_xpu for weights, _ in staged)
        self._weights, self._gradient = torch.empty(
            (2, values if staged else 1), dtype=torch.float32, device="cpu", pin_memory=pinned
        )

    def fetch(self, entry: int, begin: int, end: int) -> tuple[object, object]:
        weights, gradient = self._pairs[entry]
        return (
            capsule(read_run(weights, begin, self._weights.view(weights.dtype)[: end - begin])),
            capsule(read_run(gradient, begin, self._gradient.view(gradient.dtype)[: end - begin])),
        )

    def put_back(self, entry: int, begin: int, end: int) -> None:
        weights, _ = self._pairs[entry]
        run = self._weights.view(weights.dtype)[: end - begin]
        for block, part in _beside(weights, begin, run):
            block.copy_(part)
