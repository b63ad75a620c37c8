"""Which values of a matrix, or of a stack of matrices, a rank holds."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch

from tiercel.errors import UserError
from tiercel.torch.parallel.grid import Arrival, Axis, Grid, sendable
from tiercel.torch.parallel.split import Split, copy_of


@dataclass(frozen=True)
class Placement:
    """X and Y split a matrix into blocks, and Z splits a block's rows into slices."""

    rows: Split
    columns: Split
    slices: Split
    weight: str = field(compare=False)  # The name of the parameter, for messages.
    grid: Grid | None = field(default=None, compare=False)  # None if it was read from a file.
    stack: tuple[int, ...] = ()  # The number of experts, whose matrices are all split alike.

    @functools.cached_property
    def whole_shape(self) -> tuple[int, ...]:
        return *self.stack, self.rows.whole_size, self.columns.whole_size

    @property
    def part_shape(self) -> tuple[int, ...]:
        return *self.stack, self.slices.own_size, self.columns.own_size

    @property
    def row_dim(self) -> int:
        return len(self.stack)

    @property
    def name(self) -> str:
        """Such as "2/2 x 1/1 x 1/4". Saved states of `tiercel.torch.AdamW` record it."""
        return " x ".join(f"{each.axis.index + 1}/{each.axis.size}" for each in self._splits)

    def block_of(self, whole: torch.Tensor) -> torch.Tensor:
        return self.columns.own(self.rows.own(whole, self.row_dim), self.row_dim + 1)

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        return self.slices.own(self.block_of(whole), self.row_dim)

    def start_sum_on_z(self, block: torch.Tensor) -> Arrival:
        """This rank's part of the sum."""
        return self.slices.start_sum_of_own(block, self.row_dim)

    def pieces_of(self, part: torch.Tensor) -> dict[torch.Size, torch.Tensor]:
        """Views that are rectangles of the whole too, each under its first row and column there."""
        first, end = self.slices.parts[self.slices.axis.index]
        pieces, stack_at = {}, [0] * len(self.stack)
        for row, own_rows in self.rows.runs():
            rows = range(max(own_rows.start, first), min(own_rows.stop, end))
            for column, columns in self.columns.runs():
                if rows and columns:
                    at = torch.Size((*stack_at, row + rows.start - own_rows.start, column))
                    piece = part.narrow(-2, rows.start - first, len(rows))
                    pieces[at] = piece.narrow(-1, columns.start, len(columns))
        return pieces

    def live_grid(self) -> Grid:
        if self.grid is None:
            raise UserError(
                f"This tensor was saved by one rank, and holds only part {self.name} of "
                f"{self.weight}. Have each rank load its own file, on the grid that saved it."
            )
        return self.grid

    def joined(self, part: torch.Tensor) -> torch.Tensor:
        """The whole matrix, once the ranks have met."""
        whole = sendable(copy_of(part))  # The part may stand for values that are not in memory.
        for split, dim in ((self.slices, 0), (self.columns, 1), (self.rows, 0)):
            whole = split.start_join(whole, self.row_dim + dim)()
        return whole.to(part.device).contiguous()

    def record(self) -> tuple[Any, ...]:
        """In plain values, for a file."""
        splits = [
            (each.axis.size, each.axis.index, each.axis.name, each.parts, each.sections)
            for each in self._splits
        ]
        return splits, self.weight

    @staticmethod
    def from_record(splits: list[Any], weight: str, stack: tuple[int, ...]) -> "Placement":
        rows, columns, slices = (Split(Axis(*each[:3]), *each[3:]) for each in splits)
        return Placement(rows, columns, slices, weight, stack=stack)

    @property
    def _splits(self) -> tuple[Split, Split, Split]:
        return self.rows, self.columns, self.slices
