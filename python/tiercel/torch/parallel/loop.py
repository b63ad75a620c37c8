"""`model.parallel`: what a training loop needs beside the model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, SupportsFloat

import torch

from tiercel import _engine
from tiercel.errors import UserError
from tiercel.torch.parallel.balance import Balances
from tiercel.torch.parallel.passes import Passes


class Parallel:
    """All ranks call its methods together, except for `share`."""

    def __init__(
        self, passes: Passes, balances: Balances, left_alone: dict[str, str], split_fraction: float
    ) -> None:
        self._grid = passes.grid
        self._gradients = passes.gradients
        self._balances = balances
        #: The sizes of X, Y, Z and D.
        self.grid = passes.grid.shape
        #: Into how many shares a batch is cut, and which is this rank's.
        self.shares, self.share_index = passes.grid.shares, passes.grid.share_index
        #: For each module whose matrices stay whole, the reason.
        self.left_alone = left_alone
        #: How much of the model's parameters is split, from 0 to 1.
        self.split_fraction = split_fraction

    def share(self, batch: Any) -> Any:
        """This rank's rows of a tensor, or of every tensor in a dict, list or tuple."""
        if isinstance(batch, Mapping):
            return {key: self.share(value) for key, value in batch.items()}
        if isinstance(batch, list | tuple):
            items = [self.share(item) for item in batch]
            return getattr(batch, "_make", type(batch))(items)
        if batch is None:
            return None
        if not isinstance(batch, torch.Tensor) or batch.dim() == 0:
            raise UserError(
                f"share takes tensors with rows, not {batch!r:.60}. Take it out of the batch, or "
                "make a tensor of its list."
            )
        if len(batch) < self.shares:
            raise UserError(
                f"The grid {self.grid} cuts a batch {self.shares} ways, but this one has "
                f"{len(batch)} rows. Enlarge it, drop a last short one, or move ranks to X or Y."
            )
        return batch[slice(*_engine.batch_share(self.grid, self._grid.world.index, len(batch)))]

    def mean(self, loss: torch.Tensor, targets: SupportsFloat) -> torch.Tensor:
        """The whole batch's loss, from this share's mean over so many targets.

        Its backward pass gives the gradients of that loss. A share without targets counts for
        nothing, although its own mean is NaN. If `loss` is what a mixture of experts of
        `transformers` returned, its load-balancing term becomes the whole batch's too.
        """
        count, world, balance = float(targets), self._grid.world, self._balances.in_loss(loss)
        self._grid.meeting.hold("take the mean of a loss")
        if self._balances.are_noted and world.agrees_on(balance is None) and balance:
            term, whole = balance.part_of_whole(world)
            balanced = _Weighted.apply(term, whole, world.size)
            return self._mean(loss - balance.added, count) + balanced.to(loss.dtype)
        return self._mean(loss, count)

    def _mean(self, loss: torch.Tensor, count: float) -> torch.Tensor:
        weighted, total = self._grid.world.totals([loss.item() * count if count else 0.0, count])
        if total == 0:
            raise UserError("No rank has a target in this batch, so it has no loss. Skip it.")
        return _Weighted.apply(loss, weighted / total, count * self._grid.world.size / total)

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """As PyTorch's, but it first does the averaging that `no_sync` has put off."""
        return self._gradients.clip(max_norm)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in it leave the averaging to the next one outside, which saves time."""
        before, self._gradients.postponed = self._gradients.postponed, True
        try:
            yield
        finally:
            self._gradients.postponed = before


class _Weighted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, value: float, weight: float) -> torch.Tensor:
        ctx.weight = weight
        return torch.full_like(loss, value)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient * ctx.weight, None, None
