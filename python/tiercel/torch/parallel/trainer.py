"""Hugging Face's `Trainer` on a parallel model.

It deals out batches and gathers results by rank, as it does for DDP, so a step has the same rows on
any grid. Ranks on X and Y must compute together, so they run each other's batches in turn.
"""

import functools
import json
import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import send_to_device
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.trainer_utils import get_last_checkpoint

from tiercel.errors import UserError
from tiercel.torch.parallel.grid import Grid

GRID_FILE = "tiercel-grid.json"


def check(trainer: transformers.Trainer, ranks: int) -> None:
    if isinstance(trainer, _OnGrid):
        raise UserError("This Trainer is parallel already. Give it to parallelize once.")
    accelerator = trainer.accelerator
    others = {
        "fsdp": trainer.is_fsdp_enabled,
        "deepspeed": trainer.is_deepspeed_enabled,
        "parallelism_config": getattr(accelerator, "parallelism_config", None),
        "model_init": trainer.model_init,
        "save_on_each_node": trainer.args.save_on_each_node,
        "enable_jit_checkpoint": getattr(trainer.args, "enable_jit_checkpoint", False),
    }
    for name, is_used in others.items():
        if is_used:
            raise UserError(f"parallelize cannot work with the Trainer's `{name}`. Leave that out.")
    if trainer.model_wrapped is not trainer.model:
        raise UserError("This Trainer has wrapped its model. Call parallelize before train().")
    if type(trainer)._prepare_inputs is not transformers.Trainer._prepare_inputs:
        raise UserError(
            f"{type(trainer).__name__} makes its inputs in a way of its own, which parallelize "
            "cannot share among ranks. Use Trainer or SFTTrainer, or a loop of your own."
        )
    if accelerator.num_processes != ranks:
        raise UserError(
            f"The job has {ranks} ranks, but the Trainer counts {accelerator.num_processes}. Start "
            "it with torchrun and, if there is no GPU, give TrainingArguments use_cpu=True."
        )


def grid_to_resume_on(trainer: transformers.Trainer, ranks: int) -> list[int] | None:
    """That of the last checkpoint, since the planner need not choose the same grid twice."""
    folder = Path(trainer.args.output_dir)
    last = get_last_checkpoint(folder) if folder.is_dir() else None
    parts = _saved_parts(Path(last)) if last else None
    if parts is None or ranks % math.prod(parts):
        return None
    return [*parts, ranks // math.prod(parts)]


def adapt(trainer: transformers.Trainer, grid: Grid) -> None:
    kind: type = type(trainer)
    trainer.__class__ = type(kind.__name__, (_OnGrid, kind), {"__module__": kind.__module__})
    trainer._grid = grid
    # In this mode accelerate adds mixed precision, but no DDP.
    accelerator = trainer.accelerator
    accelerator.prepare_model = functools.partial(accelerator.prepare_model, evaluation_mode=True)


def _saved_parts(checkpoint: Path) -> list[int] | None:
    """The sizes of X, Y and Z, or None if it was saved without parallelize."""
    file = checkpoint / GRID_FILE
    return json.loads(file.read_text())["grid"][:3] if file.exists() else None


class _OnGrid(transformers.Trainer):
    """Mixed into the class of the user's Trainer."""

    _grid: Grid
    _whole_state: dict[str, Any] | None = None

    def training_step(self, model: torch.nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        turns = self._turns(inputs)
        total = 0
        ends_step = self.accelerator.sync_gradients
        for index, turn in enumerate(turns, 1):
            is_last = ends_step and index == len(turns)
            with nullcontext() if is_last else self.model.parallel.no_sync():
                total = total + super().training_step(model, turn, *args, **kwargs)
        # DDP would take the mean over the ranks whose batches were summed here.
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        if ends_step and len(turns) > 1 and gradients:
            torch._foreach_div_(gradients, len(turns))
        return total / len(turns)

    def prediction_step(
        self, model: torch.nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        own = self._grid.y.index * self._grid.x.size + self._grid.x.index
        # Each batch gets its own mean, as in one process. Weighting it by the other ranks' targets
        # would count the repeated rows that fill the last round.
        averages = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices = False
        try:
            for index, turn in enumerate(self._turns(inputs)):
                result = super().prediction_step(model, turn, *args, **kwargs)
                if index == own:
                    kept = result
        finally:
            self.args.average_tokens_across_devices = averages
        return kept

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """All ranks gather the weights, and those that the Trainer chooses write them."""
        self._whole_state = self.model.state_dict()
        try:
            super().save_model(*args, **kwargs)
        finally:
            self._whole_state = None

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, self._whole_state if state_dict is None else state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder, grid = Path(output_dir), self._grid
        folder.mkdir(parents=True, exist_ok=True)
        if grid.d.index == 0:
            torch.save(self.optimizer.state_dict(), folder / self._file_of_part())
        if grid.world.index == 0:
            torch.save(self.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)
            (folder / GRID_FILE).write_text(json.dumps({"grid": grid.shape}))
        # The Trainer goes on to mark the checkpoint as complete, and to delete older ones.
        self.accelerator.wait_for_everyone()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or (parts := _saved_parts(Path(checkpoint))) in (None, [1, 1, 1]):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        if parts != list(self._grid.shape[:3]):
            x, y, z = parts
            raise UserError(
                f"{checkpoint} holds the optimizer's state in parts for X, Y, Z = {x}, {y}, {z}, "
                f"and the grid is {self._grid.shape}. Give parallelize grid=({x}, {y}, {z}, D), "
                "with any D."
            )
        read = functools.partial(torch.load, map_location="cpu", weights_only=True)
        self.optimizer.load_state_dict(read(Path(checkpoint, self._file_of_part())))
        self.lr_scheduler.load_state_dict(read(Path(checkpoint, SCHEDULER_NAME)))

    def _file_of_part(self) -> str:
        """The first has the usual name, or a plain Trainer would resume with a fresh optimizer."""
        grid = self._grid
        place = (grid.x.index, grid.y.index, grid.z.index)
        return "optimizer-{}-{}-{}.pt".format(*place) if any(place) else OPTIMIZER_NAME

    def _turns(self, inputs: Any) -> list[Any]:
        """The batches of all ranks on X and Y."""
        grid = self._grid
        if grid.x.size * grid.y.size == 1:
            return [inputs]
        grid.meeting.hold("exchange batches")
        rows = grid.y.objects(grid.x.objects(send_to_device(inputs, "cpu")))
        return [batch for row in rows for batch in row]
