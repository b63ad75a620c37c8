"""The options of `tiercel plan`: those of `train`, and what to plan for."""

from dataclasses import dataclass
from pathlib import Path

from tiercel.options import TrainingChoices, values
from tiercel.options.base import python_option

PLAN = "the plan"


@dataclass(frozen=True, kw_only=True)
class PlanOptions(TrainingChoices):
    cluster: Path | None = python_option(
        PLAN,
        values.path,
        "NAME_OR_FILE",
        "predict for perlmutter, frontier, alps, h100-server, gaming-pc or a file (this machine)",
    )
    html: Path | None = python_option(
        PLAN, values.path, "FILE", "write a page with the step's charts"
    )
