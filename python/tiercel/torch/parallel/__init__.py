"""`parallelize`: the linear layers and the experts of any module, on a 4D grid of ranks."""

import atexit
import math
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from tiercel.errors import UserError
from tiercel.torch.parallel import checks, report
from tiercel.torch.parallel.balance import Balances
from tiercel.torch.parallel.blocks import Block
from tiercel.torch.parallel.experts import ParallelExperts, shards_of
from tiercel.torch.parallel.generation import keep_generation_in_step
from tiercel.torch.parallel.grid import (
    Axis,
    Grid,
    buckets_of,
    flattened,
    sendable,
    unflattened,
)
from tiercel.torch.parallel.layers import ParallelEmbedding, ParallelLinear
from tiercel.torch.parallel.loop import Parallel
from tiercel.torch.parallel.optimizer_state import watch_optimizers
from tiercel.torch.parallel.passes import Passes
from tiercel.torch.parallel.placement import Placement
from tiercel.torch.parallel.planning import choose_grid
from tiercel.torch.parallel.recognition import FoundBlock, find_blocks
from tiercel.torch.parallel.shards import Shard
from tiercel.torch.parallel.split import Split
from tiercel.torch.parallel.split_tensor import allow_in_foreach
from tiercel.torch.parallel.survey import SELECTED, Survey, is_linear, stores_transposed, widths_of
from tiercel.torch.parallel.wrappers import refuse_ddp_on

ModelOrTrainer = TypeVar("ModelOrTrainer")


def parallelize(
    model: ModelOrTrainer,
    grid: Sequence[int] | None = None,
    *,
    batch_size: int | None = None,
    seq_len: int = 1024,
    exclude: Iterable[str] = (),
) -> ModelOrTrainer:
    """Splits `model`'s linear layers and experts, in place, and returns it. All ranks call it.

    Every rank gets its part of the first rank's weights. From then on `backward` leaves gradients
    that are the mean over the batch's shares, `state_dict` gathers the whole model, and
    `model.parallel` has the rest of what a loop needs. Given a Hugging Face `Trainer`, it splits
    that one's model, and makes it train, evaluate, save and resume on the grid.

    With no `grid`, the planner chooses one for passes of `batch_size` rows over all ranks, each of
    `seq_len` tokens. `exclude` names modules whose layers must stay whole.
    """
    exclude = [exclude] if isinstance(exclude, str) else list(exclude)
    trainers = sys.modules.get("transformers.trainer")
    if trainers is not None and isinstance(model, trainers.Trainer):
        warning = _parallelize_trainer(model, grid, batch_size, seq_len, exclude)
    else:
        warning = _parallelize_model(model, grid, batch_size, seq_len, exclude)
    if warning is not None:
        warnings.warn(warning, stacklevel=2)
    return model


def _parallelize_trainer(
    trainer: Any, grid: Sequence[int] | None, rows: int | None, seq_len: int, exclude: list[str]
) -> str | None:
    from tiercel.torch.parallel import trainer as trainers  # It imports transformers.

    model, warning = trainer.model, None
    _join_job(model)
    world = Axis.of_all_ranks()
    trainers.check(trainer, world.size)
    if not isinstance(getattr(model, "parallel", None), Parallel):
        if grid is None:
            grid = world.objects(trainers.grid_to_resume_on(trainer, world.size))[0]
        rows = trainer.args.train_batch_size * world.size if rows is None else rows
        warning = _parallelize_model(model, grid, rows, seq_len, exclude)
    elif exclude or (grid is not None and tuple(grid) != model.parallel.grid):
        raise UserError("This Trainer's model is split already. Give parallelize only the Trainer.")
    if world.size > 1:
        trainers.adapt(trainer, model.parallel._grid)
    return warning


def _parallelize_model(
    model: nn.Module, grid: Sequence[int] | None, rows: int | None, seq_len: int, exclude: list[str]
) -> str | None:
    """Returns what this rank should warn of."""
    checks.check_model(model)
    _join_job(model)
    world = Axis.of_all_ranks()
    batch = (max(8, world.size) if rows is None else rows, seq_len)
    shape = None if grid is None else checks.checked_grid(grid, world.size)
    survey = Survey(model, exclude, splits_experts=shape is not None and shape[2] == 1)
    checks.check_batch(*batch)
    checks.check_same_job(survey, shape or batch, world)
    _take_first_ranks_state(model, world)
    model.zero_grad()

    found = find_blocks(survey)
    shape = shape or choose_grid(survey, found, batch)
    if shape[2] == 1 and SELECTED in survey.left_alone.values():
        survey = Survey(model, exclude, splits_experts=True)
        found = find_blocks(survey)
    passes = _split(survey, found, Grid(shape))
    left_alone = survey.left_alone
    if world.size > 1 and shape[3] == world.size:
        reason = "the grid splits only the batch"
        layers = [each for layer in survey.linears for each in survey.tied_to(layer)]
        layers += [stack.module for stack in survey.stacks]
        left_alone = left_alone | {survey.name_of(layer): reason for layer in layers}
    balances = Balances(model, passes.grid.shares)
    model.parallel = Parallel(passes, balances, left_alone, report.split_fraction(model))
    if world.size > 1:
        refuse_ddp_on(model)
    if math.prod(shape[:3]) == 1:
        return None
    allow_in_foreach()
    watch_optimizers()
    keep_generation_in_step(model, passes.grid)
    return report.warning_for(model, survey.left_alone) if world.index == 0 else None


def _join_job(model: nn.Module) -> None:
    """Under torchrun, a script need not start torch.distributed itself."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        device = next(model.parameters()).device
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        dist.init_process_group(dist.get_default_backend_for_device(device))
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


@torch.no_grad()
def _take_first_ranks_state(model: nn.Module, world: Axis) -> None:
    if world.size == 1:
        return
    tensors = [each for each in (*model.parameters(), *model.buffers()) if each.numel() > 0]
    for bucket in buckets_of(tensors):
        flat = sendable(flattened(bucket))
        dist.broadcast(flat.view(torch.uint8), 0)
        firsts = unflattened(flat.to(bucket[0].device), bucket)
        for tensor, first in zip(bucket, firsts, strict=True):
            # Weights that are mapped from a file take no memory of their own until written.
            if not torch.equal(tensor, first):
                tensor.copy_(first)


def _split(survey: Survey, found: list[FoundBlock], grid: Grid) -> Passes:
    splits_layers = math.prod(grid.shape[:3]) > 1
    blocks = [Block(b, grid.x) for b in found if splits_layers and b.most_parts >= grid.x.size]
    block_of = {layer: block for block in blocks for layer in block.splits}
    shards: dict[nn.Module, Shard] = {}
    for layer in survey.linears if splits_layers else ():
        if layer not in shards:
            shard = _shard(layer, survey.name_of(layer), block_of.get(layer), grid)
            shards |= dict.fromkeys(survey.tied_to(layer), shard)
    stacks = {
        stack.module: shards_of(stack, survey.name_of(stack.module), grid)
        for stack in (survey.stacks if splits_layers else ())
    }

    passes = Passes(survey.model, grid)
    for experts, own in stacks.items():
        ParallelExperts.adopt(experts, own, passes)
    for layer, shard in shards.items():
        if is_linear(layer):
            ParallelLinear.adopt(layer, {"weight": shard}, passes)
            layer.stores_transposed, layer.in_block = stores_transposed(layer), block_of.get(layer)
        else:
            ParallelEmbedding.adopt(layer, {"weight": shard}, passes)
    if grid.world.size > 1:
        passes.follow(survey.with_ancestors([*(shards or survey.linears), *stacks]))
    return passes


def _shard(layer: nn.Module, name: str, block: Block | None, grid: Grid) -> Shard:
    input_width, output_width = widths_of(layer)
    if block is not None and layer is block.closing:
        inputs, outputs = block.splits[layer], Split.evenly(grid.y, output_width)
    else:
        inputs = Split.evenly(grid.y, input_width)
        outputs = block.splits[layer] if block else Split.evenly(grid.x, output_width)
    rows, columns = (inputs, outputs) if stores_transposed(layer) else (outputs, inputs)
    slices = Split.evenly(grid.z, rows.own_size)
    return Shard(layer.weight, Placement(rows, columns, slices, f"{name}.weight".lstrip("."), grid))
