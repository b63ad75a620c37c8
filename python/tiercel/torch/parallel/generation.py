"""`generate` of `transformers`, on ranks that must take every step together."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tiercel.torch.parallel.grid import Grid
from tiercel.torch.parallel.random_stream import generator_states, set_generator_states


def keep_generation_in_step(model: nn.Module, grid: Grid) -> None:
    for module in model.modules():
        if any(base.__name__ == "GenerationMixin" for base in type(module).__mro__):
            module.generate = _in_step(module.generate, module, grid)


def _in_step(generate: Callable[..., Any], module: nn.Module, grid: Grid) -> Callable[..., Any]:
    @functools.wraps(generate)
    def generate_in_step(*args: Any, **kwargs: Any) -> Any:
        """Ranks with one share sample from their first's generator. No share on Z stops early."""
        grid.meeting.hold("generate")
        if grid.z.size > 1:
            kwargs["synced_gpus"] = True
        device = next(module.parameters()).device
        own = generator_states(device)
        firsts = grid.y.objects(grid.x.objects(own)[0])[0]
        set_generator_states(device, firsts)
        try:
            return generate(*args, **kwargs)
        finally:
            if not all(map(torch.equal, own, firsts)):
                set_generator_states(device, own)

    return generate_in_step
