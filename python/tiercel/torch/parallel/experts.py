"""Stacked experts on the grid. Each is split as an MLP is, so their number need divide nothing.

What a rank exchanges depends on the number of its tokens, and never on the experts that they chose.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from tiercel.torch.parallel.grid import Axis, Grid
from tiercel.torch.parallel.layers import Sharded, product_dtype
from tiercel.torch.parallel.placement import Placement
from tiercel.torch.parallel.shards import Shard
from tiercel.torch.parallel.split import Split, lent, summed
from tiercel.torch.parallel.stacks import DOWN, Stack


def shards_of(stack: Stack, name: str, grid: Grid) -> dict[str, Shard]:
    count, hidden, width = stack.sizes
    outer, inner = Split.evenly(grid.y, hidden), Split.evenly(grid.x, width)
    # A rank needs the gate of each of its inner values.
    if not stack.module.has_gate:
        opened = inner
    elif stack.module.is_concatenated:
        opened = Split(grid.x, inner.parts, sections=2)
    else:
        opened = Split(grid.x, [(2 * begin, 2 * end) for begin, end in inner.parts])

    def shard(key: str, inputs: Split, outputs: Split) -> Shard:
        rows, columns = (inputs, outputs) if stack.module.is_transposed else (outputs, inputs)
        slices = Split.evenly(grid.z, rows.own_size)
        placement = Placement(rows, columns, slices, f"{name}.{key}".lstrip("."), grid, (count,))
        return Shard(stack.weights[key], placement)

    return {stack.up: shard(stack.up, outer, opened), DOWN: shard(DOWN, inner, outer)}


class ParallelExperts(Sharded):
    """It takes and returns whole activations, and replaces any implementation of experts."""

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # Families name the three differently.
        x, chosen, weights = inspect.signature(super().forward).bind(*args, **kwargs).args
        grid, (up, down) = self.passes.grid, self.shards
        outer, opened = self._inputs_and_outputs(up)
        chosen = _of_first_rank(_of_first_rank(chosen, grid.x), grid.y)
        experts, order = chosen.flatten().sort(stable=True)
        counts = experts.bincount(minlength=len(self.shards[up].parameter)).tolist()
        dtype = product_dtype(self.shards[up], x)

        rows = lent(outer.cut(x.to(dtype), 1), grid.x)[order // chosen.shape[1]]
        rows = summed(self._multiply(up, rows, counts), grid.y)
        if self.has_bias:
            rows = rows + opened.cut(getattr(self, f"{up}_bias"), 1)[experts].to(dtype)
        rows = self._apply_gate(rows) if self.has_gate else self.act_fn(rows)
        rows = self._multiply(down, lent(rows.to(dtype), grid.y), counts)

        # A token's rows are added up before the sum on X, which then sends one row for each token.
        rows = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, chosen.shape)
        mixed = (rows * lent(lent(weights, grid.x), grid.y)[..., None]).sum(1)
        result = outer.join(summed(mixed.to(x.dtype), grid.x), 1)
        if self.has_bias:
            biases = getattr(self, f"{down}_bias")
            shares = biases.new_zeros(len(x), len(biases))
            result = result + shares.scatter_add(1, chosen, weights.to(biases.dtype)) @ biases
        return result.to(x.dtype)

    def _inputs_and_outputs(self, name: str) -> tuple[Split, Split]:
        shard = self.shards[name]
        return (shard.rows, shard.columns) if self.is_transposed else (shard.columns, shard.rows)

    def _multiply(self, name: str, rows: torch.Tensor, counts: list[int]) -> torch.Tensor:
        block = self.block_of(name, rows.dtype)
        return _GroupedProduct.apply(rows, block, counts, self, self.shards[name])


def _of_first_rank(chosen: torch.Tensor, axis: Axis) -> torch.Tensor:
    """Kernels need not give all ranks the same bits, so a near tie could fall either way."""
    return chosen if axis.size == 1 else axis.start_gather(chosen.contiguous())()[0]


def _groups(counts: list[int]) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, and those rows."""
    end = 0
    for expert, count in enumerate(counts):
        end += count
        if count:
            yield expert, slice(end - count, end)


def _grouped(rows: torch.Tensor, matrices: torch.Tensor, counts: list[int]) -> torch.Tensor:
    """PyTorch's `grouped_mm` needs widths that are aligned, which a rank's need not be."""
    result = rows.new_empty(len(rows), matrices.shape[2])
    for expert, own in _groups(counts):
        torch.mm(rows[own], matrices[expert], out=result[own])
    return result


class _GroupedProduct(torch.autograd.Function):
    """It keeps no gathered weights: the backward pass gathers them again."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        block: torch.Tensor,
        counts: list[int],
        layer: ParallelExperts,
        shard: Shard,
    ) -> torch.Tensor:
        ctx.counts, ctx.layer, ctx.shard, ctx.block_shape = counts, layer, shard, block.shape
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, shard.parameter)
        return _grouped(rows, block if layer.is_transposed else block.mT, counts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, passes, transposed = ctx.saved_tensors[0], ctx.layer.passes, ctx.layer.is_transposed
        of_rows = of_block = None
        if ctx.needs_input_grad[0]:
            passes.gradients.await_end_of_backward()
            (block,) = passes.gatherer.blocks((ctx.shard,), gradient.dtype, for_gradient=True)
            of_rows = _grouped(gradient, block.mT if transposed else block, ctx.counts)
            del block
        if ctx.needs_input_grad[1]:
            of_block = gradient.new_zeros(ctx.block_shape)
            left, right = (rows, gradient) if transposed else (gradient, rows)
            for expert, own in _groups(ctx.counts):
                torch.mm(left[own].T, right[own], out=of_block[expert])
        return of_rows, of_block, None, None, None
