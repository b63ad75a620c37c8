"""Follows the calls of a model's modules, to know when a forward pass begins and ends."""

from collections.abc import Iterable, Iterator, Mapping

import torch

from tiercel.errors import UserError
from tiercel.torch.parallel.gradients import Gradients
from tiercel.torch.parallel.grid import Grid
from tiercel.torch.parallel.operations import in_backward
from tiercel.torch.parallel.random_stream import RandomStream
from tiercel.torch.parallel.shards import Gatherer
from tiercel.torch.parallel.state_copies import StateCopies
from tiercel.torch.parallel.wrappers import refuse_ddp_around

SAMPLED_VALUES = 4096
SAMPLED_INTEGERS = 2**20
# Activations that are passed back in may differ in their last bits.
INPUT_TOLERANCE = 1e-4


class Passes:
    """What the parallel layers of one model share. A pass is the outermost call of any module."""

    def __init__(self, model: torch.nn.Module, grid: Grid) -> None:
        self.grid = grid
        self.gatherer = Gatherer(grid)
        self.gradients = Gradients(model, grid, self.gatherer)
        self.state_copies = StateCopies()
        self.calls: list[torch.nn.Module] = []
        self._were_outermost: set[torch.nn.Module] = set()
        self._stream: RandomStream | None = None

    def follow(self, modules: Iterable[torch.nn.Module]) -> None:
        for module in modules:
            module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
            module.register_forward_hook(self._leave, always_call=True)

    def _enter(self, module: torch.nn.Module, *arguments: object) -> None:
        self.calls.append(module)
        if len(self.calls) > 1:
            self._were_outermost.discard(module)
            return
        if not in_backward():
            refuse_ddp_around(module)
            self.grid.meeting.hold("run a forward pass")
            self.state_copies.refuse_lost_writes()
            if torch.is_grad_enabled():
                self.gradients.refuse_added_parameters()
            self._were_outermost.add(module)
            self.gatherer.end_pass()
            self.gradients.forget_failed_backward()
        # Recomputing a part of a pass restores that pass's stream by itself.
        if module in self._were_outermost:
            self._begin_stream(module, arguments)

    def _leave(self, module: torch.nn.Module, *_: object) -> None:
        if not self.calls or self.calls[-1] is not module:
            return
        self.calls.pop()
        if self.calls:
            return
        if self._stream is not None:
            self._stream.end()
            self._stream = None
        if not in_backward():
            self.gatherer.end_pass()

    def _begin_stream(self, module: torch.nn.Module, inputs: object) -> None:
        """Ranks with the same share of the batch get the same dropout, and others their own."""
        grid = self.grid
        stream = RandomStream(next(module.parameters()).device)
        exact, rough = _checksums(inputs) if grid.x.size * grid.y.size > 1 else (0, 0.0)
        seed, *bounds = grid.y.highest(grid.x.highest([stream.seed, exact, -exact, rough, -rough]))
        if sum(bounds[:2]) > 0 or sum(bounds[2:]) > INPUT_TOLERANCE:
            raise UserError(
                "Ranks that split layers on X or Y were given different inputs. Give all ranks the "
                "same batch and pass it through model.parallel.share, or give your sampler "
                "model.parallel.shares and model.parallel.share_index. Seed them alike if they "
                "sample tokens, and give a Trainer to parallelize."
            )
        stream.begin(int(seed), grid.share_index)
        self._stream = stream


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)


@torch.no_grad()
def _checksums(inputs: object) -> tuple[int, float]:
    """One of shapes and integers, and one to which each other tensor adds about 1, at any scale."""
    exact, rough = 0, 0.0
    for tensor in _tensors_in(inputs):
        if tensor.layout != torch.strided or tensor.is_nested:
            continue
        is_rough = tensor.is_floating_point() or tensor.is_complex()
        step = 1 + tensor.numel() // (SAMPLED_VALUES if is_rough else SAMPLED_INTEGERS)
        values = tensor.reshape(-1)[::step]
        places = torch.arange(len(values), device=values.device)
        if is_rough:
            values = (values.abs() if values.is_complex() else values).double().nan_to_num(0, 0, 0)
            direction = (values * places.cos()).sum() / values.norm()
            rough += float((direction + values.norm().log()).nan_to_num(0, 0, 0))
        else:
            exact += int((values.long() * (places.square() * 2654435761 % (2**31 - 1) + 1)).sum())
        exact = hash((exact, *tensor.shape)) % 2**50
    return exact, rough
