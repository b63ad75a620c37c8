"""A rank's part of a weight matrix, and its gathering on Z a layer ahead of its use."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch

from tiercel.torch.parallel.grid import Arrival, Grid
from tiercel.torch.parallel.operations import in_backward
from tiercel.torch.parallel.placement import Placement
from tiercel.torch.parallel.split import copy_of
from tiercel.torch.parallel.split_tensor import SplitTensor


class Shard:
    """Turns a parameter into a SplitTensor."""

    def __init__(self, parameter: torch.nn.Parameter, placement: Placement) -> None:
        SplitTensor(copy_of(placement.part_of(parameter.detach())), placement).take_over(parameter)
        self.parameter: SplitTensor = parameter
        self.placement = placement
        self.rows, self.columns, self.slices = placement.rows, placement.columns, placement.slices
        self._last_whole: weakref.ref[torch.Tensor] | None = None

    def start_block(self, dtype: torch.dtype) -> Arrival:
        return self.slices.start_join(self.parameter.part.to(dtype), self.placement.row_dim)

    def whole_for(self, saved: Iterable[object]) -> torch.Tensor:
        """On the CPU. It is the one among `saved` if a tied layer has put it there."""
        whole = self._last_whole() if self._last_whole else None
        if whole is None or not any(tensor is whole for tensor in saved):
            purpose = f"gather {self.placement.weight} for a state dict"
            self.placement.live_grid().meeting.hold(purpose)
            whole = self.placement.joined(self.parameter.part).cpu()
            self._last_whole = weakref.ref(whole)
        return whole


class _Request(NamedTuple):
    shards: tuple[Shard, ...]
    dtype: torch.dtype
    for_gradient: bool
    in_backward: bool

    def start(self) -> list[Arrival]:
        return [shard.start_block(self.dtype) for shard in self.shards]


class Gatherer:
    """With each request it starts the one that followed it last time."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._successors: dict[_Request, _Request] = {}
        self._last: _Request | None = None
        self._ahead: dict[_Request, list[Arrival]] = {}

    def blocks(
        self, shards: tuple[Shard, ...], dtype: torch.dtype, *, for_gradient: bool = False
    ) -> list[torch.Tensor]:
        request = _Request(shards, dtype, for_gradient, in_backward())
        if self._grid.z.size == 1:
            return [arrival() for arrival in request.start()]
        self._grid.meeting.hold(f"use {shards[0].placement.weight}")
        arrivals = self._ahead.pop(request, None) or request.start()
        self._drop_ahead()
        if self._last is not None:
            self._successors[self._last] = request
        self._last = request
        if (following := self._successors.get(request)) is not None:
            self._ahead[following] = following.start()
        return [arrival() for arrival in arrivals]

    def end_pass(self) -> None:
        """The weights may change before the next, so nothing is gathered for it."""
        if self._last is not None:
            self._successors.pop(self._last, None)
        self._last = None
        self._drop_ahead()

    def _drop_ahead(self) -> None:
        for arrivals in self._ahead.values():
            for arrival in arrivals:
                arrival()
        self._ahead.clear()
