"""One dimension of a tensor, divided among the ranks of an axis."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from tiercel import _engine
from tiercel.torch.parallel.grid import Arrival, Axis


@dataclass(frozen=True)
class Split:
    """Parts may differ in size, and be empty. They are padded only while they travel."""

    axis: Axis
    parts: list[tuple[int, int]]
    sections: int = 1  # Of equal size and each split alike, as GPT-2's queries, keys and values.

    @staticmethod
    def evenly(axis: Axis, count: int) -> "Split":
        return Split(axis, _engine.even_parts(count, axis.size))

    @property
    def sizes(self) -> list[int]:
        return [end - begin for begin, end in self.parts]

    @property
    def whole_size(self) -> int:
        return self.sections * self.parts[-1][1]

    @property
    def own_size(self) -> int:
        return self.sections * self.sizes[self.axis.index]

    def own(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        begin, end = self.parts[self.axis.index]
        sections = whole.unflatten(dim, (self.sections, self.parts[-1][1]))
        return sections.narrow(dim + 1, begin, end - begin).flatten(dim, dim + 1)

    def runs(self) -> list[tuple[int, range]]:
        """For each section, where this rank's values begin in the whole, and lie in its part."""
        (begin, end), length = self.parts[self.axis.index], self.parts[-1][1]
        size = end - begin
        return [(i * length + begin, range(i * size, (i + 1) * size)) for i in range(self.sections)]

    def start_join(self, part: torch.Tensor, dim: int) -> Arrival:
        if self.axis.size == 1:
            return lambda: part
        sizes = self.sizes
        sections = part.unflatten(dim, (self.sections, sizes[self.axis.index]))
        gathering = self.axis.start_gather(_padded(sections, dim + 1, max(sizes)))

        def arrival() -> torch.Tensor:
            padded = gathering()
            if dim == 0 and self.sections == 1 and min(sizes) == max(sizes):
                return padded.flatten(0, 2)
            parts = [each.narrow(dim + 1, 0, n) for each, n in zip(padded, sizes, strict=True)]
            return torch.cat(parts, dim + 1).flatten(dim, dim + 1)

        return arrival

    def start_sum_of_own(self, whole: torch.Tensor, dim: int) -> Arrival:
        sizes = self.sizes
        if min(sizes) == max(sizes):
            stacked = whole.unflatten(dim, (len(sizes), sizes[0])).movedim(dim, 0).contiguous()
        else:
            parts = whole.split(sizes, dim)
            stacked = torch.stack([_padded(part, dim, max(sizes)) for part in parts])
        scattering = self.axis.start_scatter(stacked)
        return lambda: scattering().narrow(dim, 0, self.own_size).contiguous()

    def cut(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """`own`, for a tensor that is the same on all the ranks and needs its whole gradient."""
        return whole if self.axis.size == 1 else _Cut.apply(whole, self, dim)

    def join(self, part: torch.Tensor, dim: int, *, used_alike: bool = True) -> torch.Tensor:
        """Unless all ranks do the same with the whole, their gradients have to be summed."""
        return part if self.axis.size == 1 else _Join.apply(part, self, dim, used_alike)


def summed(tensor: torch.Tensor, axis: Axis) -> torch.Tensor:
    """For ranks that all do the same with the sum."""
    return tensor if axis.size == 1 else _Sum.apply(tensor, axis)


def lent(tensor: torch.Tensor, axis: Axis) -> torch.Tensor:
    """For ranks that each do a part of the work on it, so their gradients have to be summed."""
    return tensor if axis.size == 1 else _Lend.apply(tensor, axis)


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _padded(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    if tensor.shape[dim] == size:
        return tensor.contiguous()
    padded = tensor.new_zeros((*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]))
    padded.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    return padded


class _Cut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, split: Split, dim: int) -> torch.Tensor:
        ctx.split, ctx.dim = split, dim
        return copy_of(split.own(whole, dim))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.split.start_join(gradient, ctx.dim)(), None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, part: torch.Tensor, split: Split, dim: int, used_alike: bool
    ) -> torch.Tensor:
        ctx.split, ctx.dim, ctx.used_alike = split, dim, used_alike
        # Autograd would forbid changing a view in place, as ReLU(inplace=True) does.
        return split.start_join(part, dim)().detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        if not ctx.used_alike:
            gradient = ctx.split.axis.start_sum(copy_of(gradient))()
        return ctx.split.own(gradient, ctx.dim), None, None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, tensor: torch.Tensor, axis: Axis) -> torch.Tensor:
        return axis.start_sum(copy_of(tensor))()

    @staticmethod
    def backward(_ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _Lend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, axis: Axis) -> torch.Tensor:
        ctx.axis = axis
        return tensor.view_as(tensor)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.axis.start_sum(copy_of(gradient))(), None
