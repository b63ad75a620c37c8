"""The parallel layers. Each is mixed into the class of the layer that it was."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from tiercel.errors import UserError
from tiercel.torch.parallel.bytecode import only_describes_weights
from tiercel.torch.parallel.passes import Passes
from tiercel.torch.parallel.shards import Shard
from tiercel.torch.parallel.split import Split, summed
from tiercel.torch.parallel.split_tensor import SplitTensor

_REPLACED = (
    "A weight of a parallel layer has been replaced. Resize, prune and tie weights before "
    "parallelize, load a state dict without assign=True, and do not add FSDP."
)


class Sharded(torch.nn.Module):
    """Its weights are split, but state dicts get plain whole ones."""

    shards: dict[str, Shard]  # By the names of their parameters.
    passes: Passes

    @classmethod
    def adopt(cls, layer: torch.nn.Module, shards: dict[str, Shard], passes: Passes) -> None:
        bases: tuple[type, type] = (cls, type(layer))
        layer.__class__ = _mixed(*bases)
        layer.shards, layer.passes = shards, passes

    def block_of(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        return _blocks_of([self], dtype, name)[0]

    def extra_repr(self) -> str:
        placements = (shard.placement for shard in self.shards.values())
        return "; ".join(f"whole={each.whole_shape}, own={each.part_shape}" for each in placements)

    def _save_to_state_dict(self, saved: dict[str, object], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(saved, prefix, keep_vars)
        self.passes.state_copies.refuse_lost_writes()
        for name, shard in self.shards.items():
            saved[prefix + name] = whole = shard.whole_for(saved.values())
            self.passes.state_copies.watch(shard, whole)

    def _load_from_state_dict(self, saved: dict[str, object], prefix: str, *others: Any) -> None:
        super()._load_from_state_dict(saved, prefix, *others)
        for name, shard in self.shards.items():
            if prefix + name in saved:
                self.passes.state_copies.forget(shard)


class ShardedWeight(Sharded):
    """A layer with one matrix. The model's own code gets a plain whole one too."""

    @property
    def shard(self) -> Shard:
        return self.shards["weight"]

    @property
    def weight(self) -> torch.Tensor:
        if "weight" not in self._parameters:
            raise UserError(_REPLACED)
        if not self.passes.calls or only_describes_weights(sys._getframe(1).f_code):
            return self._parameters["weight"]
        block = self.block_of("weight", self.shard.parameter.dtype)
        return self.shard.rows.join(self.shard.columns.join(block, 1), 0)


class ParallelLinear(ShardedWeight):
    """By itself it takes and returns whole activations, the same on all ranks of X and Y."""

    stores_transposed: bool  # As Conv1D does, with a row for each input.
    # A block's layers may leave the call to it, and get None if it declines.
    in_block: Callable[["ParallelLinear", torch.Tensor], torch.Tensor | None] | None = None

    @property
    def inputs(self) -> Split:
        return self.shard.rows if self.stores_transposed else self.shard.columns

    @property
    def outputs(self) -> Split:
        return self.shard.columns if self.stores_transposed else self.shard.rows

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.in_block is not None and (output := self.in_block(self, input)) is not None:
            return output
        return self.joined(*multiply([self], input, cuts=True))

    def joined(self, part: torch.Tensor) -> torch.Tensor:
        whole = self.outputs.join(part, part.dim() - 1)
        return whole if self.bias is None else whole + self.bias.to(whole.dtype)


class ParallelEmbedding(ShardedWeight):
    """A table that is tied to a linear layer. Each rank looks up what lies in its block."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows, padding = self.shard.rows, self.padding_idx
        begin, end = rows.parts[rows.axis.index]
        block = self.block_of("weight", self.shard.parameter.dtype)
        # An id outside the table is nobody else's, so it fails on every rank.
        foreign = (input >= 0) & (input < rows.whole_size) & ((input < begin) | (input >= end))
        found = F.embedding(
            (input - begin).masked_fill(foreign, 0),
            block if end > begin else F.pad(block, (0, 0, 0, 1)),
            padding - begin if padding is not None and begin <= padding < end else None,
        )
        found = summed(found.masked_fill(foreign[..., None], 0), rows.axis)
        return self.shard.columns.join(found, input.dim())


def product_dtype(shard: Shard, x: torch.Tensor) -> torch.dtype:
    dtype = shard.parameter.dtype
    is_cast = torch.is_autocast_enabled(x.device.type) and dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_cast else dtype


def multiply(
    layers: Sequence[ParallelLinear], x: torch.Tensor, *, cuts: bool
) -> list[torch.Tensor]:
    """This rank's outputs of layers that read the same input, without their biases."""
    first, dtype = layers[0], product_dtype(layers[0].shard, x)
    if torch.is_autocast_enabled(x.device.type) and dtype != torch.float64:
        x = x.to(dtype)
    tokens = x.shape[:-1]
    x = x.reshape(tokens.numel(), x.shape[-1])
    if cuts:
        x = first.inputs.cut(x, 1)
    outputs = _Product.apply(x, layers, *_blocks_of(layers, dtype))
    return [output.view(*tokens, output.shape[1]) for output in outputs]


@functools.cache
def _mixed(parallel: type, original: type) -> type:
    return type(f"Parallel{original.__name__}", (parallel, original), {})


def _blocks_of(
    layers: Sequence[Sharded], dtype: torch.dtype, name: str = "weight"
) -> list[torch.Tensor]:
    """The blocks of weights, through which gradients reach the shards."""
    passes, shards = layers[0].passes, tuple(layer.shards[name] for layer in layers)
    if any(layer._parameters.get(name) is not layer.shards[name].parameter for layer in layers):
        raise UserError(_REPLACED)
    if passes.grid.z.size == 1:
        return [_Part.apply(shard.parameter).to(dtype) for shard in shards]
    return [
        _Gathered.apply(shard.parameter, block, shard, passes)
        for shard, block in zip(shards, passes.gatherer.blocks(shards, dtype), strict=True)
    ]


class _Part(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: SplitTensor) -> torch.Tensor:
        ctx.placement = parameter.placement
        return parameter.part.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> SplitTensor:
        return SplitTensor(gradient.contiguous(), ctx.placement)


class _Gathered(torch.autograd.Function):
    """Autograd would wait for the sum on Z, so that goes to `.grad` by another way."""

    @staticmethod
    def forward(
        ctx: Any, _parameter: torch.Tensor, block: torch.Tensor, shard: Shard, passes: Passes
    ) -> torch.Tensor:
        ctx.shard, ctx.gradients = shard, passes.gradients
        return block.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        try:  # PyTorch refuses this question about a leaf that `torch.autograd.grad` was asked for.
            torch._C._will_engine_execute_node(ctx.next_functions[0][0])
        except RuntimeError:
            raise UserError(
                f"On Z, the gradient of {ctx.shard.placement.weight} reaches only `.grad`. Call "
                "backward() in place of torch.autograd.grad, or move ranks from Z to X, Y or D."
            ) from None
        ctx.gradients.scatter(ctx.shard, gradient)
        return None, None, None, None


class _Product(torch.autograd.Function):
    """It keeps no gathered weights: the backward pass gathers them again."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, layers: Sequence[ParallelLinear], *blocks: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.layers, ctx.dtype = layers, x.dtype
        # Autograd notices if a saved parameter changes before the backward pass.
        parameters = [layer.shard.parameter for layer in layers]
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2:]) else None, *parameters)
        sums = [
            layer.inputs.axis.start_sum(x @ (block if layer.stores_transposed else block.T))
            for layer, block in zip(layers, blocks, strict=True)
        ]
        return tuple(arrival() for arrival in sums)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, layers, needs = ctx.saved_tensors[0], ctx.layers, ctx.needs_input_grad
        summing = None
        if needs[0]:
            passes, shards = layers[0].passes, tuple(layer.shard for layer in layers)
            passes.gradients.await_end_of_backward()
            blocks = passes.gatherer.blocks(shards, ctx.dtype, for_gradient=True)
            total = None
            for layer, block, gradient in zip(layers, blocks, gradients, strict=True):
                matrix = block.T if layer.stores_transposed else block
                total = gradient @ matrix if total is None else total.addmm(gradient, matrix)
            # This sum travels while the weights' gradients are multiplied.
            summing = layers[0].outputs.axis.start_sum(total)
        of_weights = [
            None if not needed else x.T @ gradient if layer.stores_transposed else gradient.T @ x
            for layer, gradient, needed in zip(layers, gradients, needs[2:], strict=True)
        ]
        return summing() if summing else None, None, *of_weights
