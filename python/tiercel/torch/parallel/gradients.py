"""Gradients become their mean over the batch's shares, by the end of each backward pass."""

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from tiercel.errors import RunError, UserError
from tiercel.torch.parallel.grid import Arrival, Axis, Grid, buckets_of, flattened, unflattened
from tiercel.torch.parallel.placement import Placement
from tiercel.torch.parallel.shards import Gatherer, Shard
from tiercel.torch.parallel.split import copy_of
from tiercel.torch.parallel.split_tensor import SplitTensor

# Each holds the gradient of a whole block.
MOST_SCATTERS = 8
# Of each parameter, to compare the ranks' copies.
SAMPLED_VALUES = 256


@contextmanager
def thawed(parameter: torch.nn.Parameter) -> Iterator[None]:
    """A frozen parameter takes no hooks, but needs them if the user trains it later."""
    trained = parameter.requires_grad
    parameter.requires_grad_(True)
    yield
    parameter.requires_grad_(trained)


class Gradients:
    """Averaging leaves alone what is averaged already, so passes may accumulate in `.grad`."""

    def __init__(self, model: torch.nn.Module, grid: Grid, gatherer: Gatherer) -> None:
        self.postponed = False
        self._model = model
        self._grid = grid
        self._gatherer = gatherer
        self._scatters: deque[tuple[torch.nn.Parameter, Arrival]] = deque()
        self._awaits_end = False
        self._changed = False
        self._averaged = True
        self._known = set(model.parameters())
        for parameter in model.parameters():
            if parameter.is_floating_point() or parameter.is_complex():
                with thawed(parameter):
                    parameter.register_post_accumulate_grad_hook(lambda _: self._note_change())
                    if isinstance(parameter, SplitTensor):
                        parameter.register_hook(functools.partial(_split, parameter.placement))

    def refuse_added_parameters(self) -> None:
        """They have no hook, and every rank has drawn their values by itself."""
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad and parameter not in self._known:
                raise UserError(
                    f"{name} is new or has been replaced since parallelize, so each rank would "
                    "train its own. Add adapters, and resize or replace layers, before that call, "
                    "and do not add FSDP."
                )

    def scatter(self, shard: Shard, of_block: torch.Tensor) -> None:
        """The sum on Z travels while the backward pass goes on."""
        parameter = shard.parameter
        if len(parameter._backward_hooks) > 1 or len(parameter._post_accumulate_grad_hooks) > 1:
            raise UserError(
                f"{shard.placement.weight} has a gradient hook, but on Z its gradient arrives only "
                "at the end of the backward pass. Do that work after backward(), or move ranks "
                "from Z to X, Y or D."
            )
        self._note_change()
        wide = torch.promote_types(shard.parameter.dtype, torch.float32)
        arrival = shard.placement.start_sum_on_z(of_block.to(wide))
        self._scatters.append((shard.parameter, arrival))
        if len(self._scatters) > MOST_SCATTERS:
            self._take_scatter()

    def await_end_of_backward(self) -> None:
        if not self._awaits_end:
            self._grid.meeting.hold("run a backward pass")
            self._awaits_end = True
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)

    def forget_failed_backward(self) -> None:
        while self._scatters:
            self._scatters.popleft()[1]()
        self._awaits_end = self._changed = False

    @torch.no_grad()
    def average(self) -> None:
        if self._averaged:
            return
        self._averaged = True
        self._grid.meeting.hold("average gradients")
        parts, wholes = [], []
        for parameter in self._used_on_any_rank():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if isinstance(parameter, SplitTensor):
                parts.append(_part_of_gradient(parameter))
            else:
                wholes.append(parameter.grad)
        _average(parts, self._grid.d)
        # Over X and Y too: they hold parts of some, and kernels need not give them the same bits.
        _average(wholes, self._grid.world)

    def clip(self, max_norm: float) -> torch.Tensor:
        """PyTorch's function would round the norm of bf16 gradients to bf16."""
        self.average()
        parameters = [each for each in self._model.parameters() if each.grad is not None]
        norm = torch.zeros(())
        if gradients := [each.grad for each in parameters]:
            wide = functools.reduce(torch.promote_types, (g.dtype for g in gradients), torch.float)
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients, 2, wide)))
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm.cpu()

    def _note_change(self) -> None:
        self._changed = True
        self.await_end_of_backward()

    def _take_scatter(self) -> None:
        parameter, arrival = self._scatters.popleft()
        mean = arrival() / self._grid.z.size
        if parameter.grad is None:
            parameter.grad = parameter.like(mean.to(parameter.dtype))
        else:
            _part_of_gradient(parameter).add_(mean)

    @torch.no_grad()
    def _end_backward(self) -> None:
        self._gatherer.end_pass()
        while self._scatters:
            self._take_scatter()
        changed, self._changed, self._awaits_end = self._changed, False, False
        if changed:
            self._averaged = False
            if not self.postponed:
                self.average()

    def _used_on_any_rank(self) -> list[torch.nn.Parameter]:
        """The same exchange tells whether the copies of a parameter have drifted apart."""
        trained = [each for each in self._model.parameters() if each.requires_grad]
        of_parts = _checksum(each.part for each in trained if isinstance(each, SplitTensor))
        of_wholes = _checksum(each for each in trained if not isinstance(each, SplitTensor))
        parts_differ = not self._grid.d.agrees_on(of_parts)
        most, negated_least, any_differ, *used = self._grid.world.highest(
            [of_wholes, -of_wholes, parts_differ, *(each.grad is not None for each in trained)]
        )
        if most != -negated_least or any_differ:
            raise RunError(
                "The ranks' copies of a parameter differ. Give all ranks the same optimizer and "
                "schedule, seed them alike before drawing new weights, and run the last backward "
                "pass of a step outside no_sync."
            )
        return [each for each, is_used in zip(trained, used, strict=True) if is_used]


def _split(placement: Placement, gradient: torch.Tensor | None) -> torch.Tensor | None:
    """A loss that reads a weight outside its layer yields a whole gradient, of the rank's share."""
    if isinstance(gradient, SplitTensor):
        if gradient.is_matrix and gradient.placement == placement:
            return None
        gradient = gradient.whole()
    if gradient is None:
        return None
    block, z = copy_of(placement.block_of(gradient)), placement.slices.axis
    if z.size > 1:
        placement.live_grid().meeting.hold(f"sum the gradient of {placement.weight}")
        block = placement.start_sum_on_z(block)() / z.size
    return SplitTensor(block, placement)


def _part_of_gradient(parameter: SplitTensor) -> torch.Tensor:
    """The user may have assigned a plain one."""
    if not (isinstance(parameter.grad, SplitTensor) and parameter.grad.is_matrix):
        parameter.grad = parameter.placed_alike(parameter.grad)
    return parameter.grad.part


def _checksum(tensors: Iterable[torch.Tensor]) -> float:
    """Exact, so that the order of its additions does not matter."""
    samples = [each.reshape(-1)[:: 1 + each.numel() // SAMPLED_VALUES] for each in tensors]
    if not samples:
        return 0.0
    values = torch.cat([each.to(samples[0].device) for each in samples])
    return float(values.abs().float().nan_to_num().view(torch.int32).sum() % 2**50)


def _average(gradients: list[torch.Tensor], axis: Axis) -> None:
    """In fp32 at least. One bucket travels while the next is packed."""
    if axis.size == 1:
        return
    under_way: deque[tuple[list[torch.Tensor], Arrival]] = deque()

    def unpack() -> None:
        bucket, arrival = under_way.popleft()
        means = unflattened(arrival().div_(axis.size), bucket)
        for gradient, mean in zip(bucket, means, strict=True):
            gradient.copy_(mean)

    for bucket in buckets_of(gradients):
        wide = torch.promote_types(bucket[0].dtype, torch.float32)
        under_way.append((bucket, axis.start_sum(flattened(bucket).to(wide))))
        if len(under_way) > 1:
            unpack()
    while under_way:
        unpack()
