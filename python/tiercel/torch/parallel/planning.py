"""Times the job's devices and collectives for the engine's planner, which chooses the grid."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

from tiercel import _engine
from tiercel._engine import LinearRole
from tiercel.torch.host_share import host_ranks
from tiercel.torch.parallel.grid import Axis, GridShape, sendable
from tiercel.torch.parallel.recognition import FoundBlock
from tiercel.torch.parallel.stacks import DOWN, Stack, is_stack
from tiercel.torch.parallel.survey import Survey, is_linear, widths_of

TIMED_RUNS = 3


def choose_grid(survey: Survey, blocks: list[FoundBlock], batch: tuple[int, int]) -> GridShape:
    """All ranks measure at once, and take the first one's choice."""
    world = Axis.of_all_ranks()
    weights = [layer.weight for layer in survey.linears]
    weights += [stack.weights[DOWN] for stack in survey.stacks]
    if world.size == 1 or not weights:
        return (1, 1, 1, world.size)
    weight = weights[0]
    like = sendable(weight.new_empty(0))
    has_device = like.device.type != "cpu"
    neighbours = _ranks_per_host(world)
    if has_device:
        memory_bytes = torch.get_device_module(like.device).mem_get_info(like.device)[1]
    else:
        memory_bytes = _engine.available_memory_bytes() // neighbours
    chosen = _engine.choose_module_grid(
        _shapes(survey, blocks),
        value_bytes=weight.element_size(),
        batch=batch,
        ranks=world.size,
        ranks_per_host=neighbours,
        has_device=has_device,
        memory_bytes=memory_bytes,
        rates=_processor_rates(like),
        seconds=functools.partial(_collective_seconds, like),
    )
    x, y, z, d = world.highest(chosen if world.index == 0 else [0] * 4)
    return int(x), int(y), int(z), int(d)


def _shapes(survey: Survey, blocks: list[FoundBlock]) -> list[_engine.LinearShapes]:
    def shapes(role: LinearRole, *layers: torch.nn.Module, heads: int = 0) -> _engine.LinearShapes:
        outputs = [widths_of(layer)[1] for layer in layers]
        matrices = [each for layer in layers for each in layer.parameters() if each.dim() > 1]
        trained = any(each.requires_grad for each in matrices)
        return _engine.LinearShapes(role, widths_of(layers[0])[0], outputs, heads, trained, 1, 1)

    split = {*survey.linears, *(stack.module for stack in survey.stacks)}
    listed = {}
    for layer in survey.model.modules():
        if is_linear(layer) and min(widths_of(layer)) > 0:
            listed[layer] = [
                shapes(LinearRole.alone if layer in split else LinearRole.whole, layer)
            ]
        elif is_stack(layer) and (layer in split or Stack(layer).obstacle() is None):
            listed[layer] = _shapes_of_experts(Stack(layer), is_split=layer in split)
    for block in blocks:
        listed |= {layer: [] for layer in block.opening}
        listed[block.closing] = [
            shapes(LinearRole.opening, *block.opening),
            shapes(LinearRole.closing, block.closing, heads=block.heads),
        ]
    return [each for group in listed.values() for each in group]


def _shapes_of_experts(stack: Stack, *, is_split: bool) -> list[_engine.LinearShapes]:
    count, hidden, width = stack.sizes
    up, down = stack.weights.values()
    roles = (LinearRole.opening, LinearRole.closing) if is_split else (LinearRole.whole,) * 2
    opened = width * (1 + stack.module.has_gate)
    return [
        _engine.LinearShapes(role, inputs, [outputs], 0, weight.requires_grad, count, stack.chosen)
        for role, inputs, outputs, weight in [
            (roles[0], hidden, opened, up),
            (roles[1], width, hidden, down),
        ]
    ]


def _ranks_per_host(world: Axis) -> int:
    """1 unless all hosts have the same number."""
    own = host_ranks()
    return own if world.agrees_on(own) and world.size % own == 0 else 1


def _seconds(action: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(1 + TIMED_RUNS):
        start = time.perf_counter()
        action()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _processor_rates(like: torch.Tensor) -> tuple[float, float]:
    """Flops and bytes a second."""
    side = 384 if like.device.type == "cpu" else 4096
    matrix, source = like.new_ones(side, side), like.new_ones(16 * side * side)
    target = torch.empty_like(source)
    return (
        2 * side**3 / _seconds(lambda: matrix @ matrix, like.device),
        2 * source.nbytes / _seconds(lambda: target.copy_(source), like.device),
    )


def _collective_seconds(like: torch.Tensor, gathers: bool, ranks: int, bf16_values: int) -> float:
    world = Axis.of_all_ranks()
    axis = Axis.of((ranks, 1, 1, world.size // ranks), 0)
    whole = like.new_zeros(ranks, (bf16_values + 1) // 2, dtype=torch.float32)

    def run() -> None:
        arrival = axis.start_gather(whole[0]) if gathers else axis.start_scatter(whole)
        arrival()

    return world.highest([_seconds(run, like.device)])[0]
