"""The options of the commands, declared once for the command line, YAML files and Python."""

from dataclasses import dataclass

from tiercel.errors import UserError
from tiercel.options.canaries import CanaryOptions
from tiercel.options.checkpoints import CheckpointOptions
from tiercel.options.data import DataOptions
from tiercel.options.goldfish import GoldfishOptions
from tiercel.options.held_out import HeldOutOptions
from tiercel.options.lora import LoraOptions
from tiercel.options.machine import GridOptions, MachineOptions, RecipeOptions
from tiercel.options.names import spelled
from tiercel.options.optimizer import OptimizerOptions
from tiercel.options.run import RunOptions

__all__ = ["Options", "TrainingChoices", "spelled"]


@dataclass(frozen=True, kw_only=True)
class TrainingChoices(
    RecipeOptions,
    GridOptions,
    MachineOptions,
    CheckpointOptions,
    CanaryOptions,
    GoldfishOptions,
    LoraOptions,
    OptimizerOptions,
    HeldOutOptions,
    DataOptions,
    RunOptions,
):
    """The options of `tiercel train`. Its help lists the last group first."""


class Options(TrainingChoices):
    """The same, of a run that is to take place."""

    def check(self) -> None:
        super().check()
        if self.out is None:
            raise UserError("--out is missing. Name a folder for the trained model.")
