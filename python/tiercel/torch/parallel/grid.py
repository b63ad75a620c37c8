"""A rank's place among X, Y, Z and D, and the collectives along each."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from tiercel import _engine
from tiercel.errors import UserError
from tiercel.torch.parallel.meeting import Meeting

GridShape = tuple[int, int, int, int]
# Waits for a collective that is under way, and returns its result.
Arrival = Callable[[], torch.Tensor]

BUCKET_BYTES = 32 * 2**20

# PyTorch has renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

# Groups hold sockets or GPU memory until the job ends, so the models of a job share them.
_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, dist.ProcessGroup]]
_groups = weakref.WeakKeyDictionary()


def _own_group(
    groups: Sequence[Sequence[int]], backend: str | None = None
) -> tuple[Sequence[int], dist.ProcessGroup]:
    """This rank's among `groups`, which all ranks ask for together."""
    own = next(group for group in groups if dist.get_rank() in group)
    known, key = _groups.setdefault(dist.group.WORLD, {}), (backend, *own)
    if key not in known:
        known[key], _ = dist.new_subgroups_by_enumeration(groups, backend=backend)
    return own, known[key]


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one in one coordinate. Tensors must be contiguous."""

    size: int = 1
    index: int = 0
    name: str = ""
    group: dist.ProcessGroup = field(default=None, compare=False)  # None for all ranks.

    @staticmethod
    def of_all_ranks() -> "Axis":
        return Axis(dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else Axis()

    @staticmethod
    def of(shape: GridShape, axis: int) -> "Axis":
        world = Axis.of_all_ranks()
        if shape[axis] in (1, world.size):
            return Axis() if shape[axis] == 1 else replace(world, name="XYZD"[axis])
        own, group = _own_group(_engine.groups_on(shape, axis))
        return Axis(len(own), own.index(world.index), "XYZD"[axis], group)

    def start_sum(self, tensor: torch.Tensor) -> Arrival:
        """In place."""
        return self._start(dist.all_reduce, tensor, tensor)

    def start_gather(self, part: torch.Tensor) -> Arrival:
        """The result has a new first dimension for the ranks."""
        if self.size == 1:
            return lambda: part[None]
        whole = part.new_empty((self.size, *part.shape))
        sent = torch.float16 if part.dtype == torch.int16 else part.dtype  # Gloo has no int16.
        return self._start(_all_gather, whole, whole.view(-1).view(sent), part.view(-1).view(sent))

    def start_scatter(self, whole: torch.Tensor) -> Arrival:
        """The sum over two or more ranks of `whole[self.index]`."""
        part = whole.new_empty(whole.shape[1:])
        return self._start(_reduce_scatter, part, part.view(-1), whole.view(-1))

    def _start(
        self, collective: Callable[..., dist.Work], result: torch.Tensor, *tensors: torch.Tensor
    ) -> Arrival:
        if self.size == 1 or result.numel() == 0:
            return lambda: result
        work = collective(*tensors, group=self.group, async_op=True)

        def arrival() -> torch.Tensor:
            work.wait()
            return result

        return arrival

    def objects(self, own: Any) -> list[Any]:
        """That of each rank. They are pickled."""
        gathered = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(gathered, own, self.group)
        return gathered

    def totals(self, values: Sequence[float]) -> list[float]:
        return self._combined(values, dist.ReduceOp.SUM)

    def highest(self, values: Sequence[float]) -> list[float]:
        return self._combined(values, dist.ReduceOp.MAX)

    def agrees_on(self, value: float) -> bool:
        most, negated_least = self.highest([value, -value])
        return most == -negated_least

    def _combined(self, values: Sequence[float], operation: dist.ReduceOp) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = sendable(torch.tensor(values, dtype=torch.float64, device="cpu"))
        dist.all_reduce(tensor, operation, self.group)
        return tensor.tolist()


class Grid:
    """All ranks make theirs together."""

    def __init__(self, shape: GridShape) -> None:
        self.shape = shape
        self.world = Axis.of_all_ranks()
        self.x, self.y, self.z, self.d = (Axis.of(shape, axis) for axis in range(4))
        self.shares = math.prod(shape[2:])
        self.share_index, _ = _engine.batch_share(shape, self.world.index, self.shares)
        self.meeting = Meeting()
        if (parts := math.prod(shape[:3])) > 1:
            replicas = [list(ranks) for ranks in zip(*_engine.groups_on(shape, 3), strict=True)]
            self.meeting = Meeting(parts, _own_group(replicas, "gloo")[1])

    def from_all_parts(self, tensor: torch.Tensor) -> torch.Tensor:
        """That of each rank on X, Y and Z, along a new first dimension."""
        gathered = sendable(tensor.contiguous())
        for axis in (self.x, self.y, self.z):
            gathered = axis.start_gather(gathered)()
        return gathered.flatten(0, 2).to(tensor.device)

    def __reduce__(self) -> NoReturn:
        raise UserError(
            "A parallel model cannot be copied or pickled. Copy it before parallelize, or save "
            "its state_dict()."
        )


def sendable(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, on the GPU if the job's back end reaches nothing else."""
    if not dist.is_initialized() or f"{tensor.device.type}:" in dist.get_backend_config():
        return tensor
    return tensor.to(torch.accelerator.current_accelerator())


def buckets_of(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Tensors of one dtype and device that are worth a collective together."""
    filling: dict[object, tuple[list[torch.Tensor], int]] = {}
    for tensor in tensors:
        kind = (tensor.dtype, tensor.device)
        bucket, size = filling.pop(kind, ([], 0))
        bucket.append(tensor)
        if size + tensor.nbytes >= BUCKET_BYTES:
            yield bucket
        else:
            filling[kind] = (bucket, size + tensor.nbytes)
    yield from (bucket for bucket, _ in filling.values())


def flattened(bucket: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in bucket])


def unflattened(flat: torch.Tensor, bucket: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    pieces = flat.split([tensor.numel() for tensor in bucket])
    return (piece.view(tensor.shape) for piece, tensor in zip(pieces, bucket, strict=True))
