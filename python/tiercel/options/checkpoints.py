"""When a run saves its state, when it stops, and how it continues."""

import os
import re
from dataclasses import dataclass
from typing import Any

from tiercel.errors import UserError
from tiercel.options import values
from tiercel.options.base import OptionSet, option, python_option
from tiercel.options.values import NUMBER, duration, flag, whole_number

CHECKPOINTS = "checkpoints"


def steps_or_duration(value: Any) -> int | float:
    """Steps as an int, or seconds as a float."""
    try:
        is_count = isinstance(value, int | float) or re.fullmatch(NUMBER, str(value))
        return whole_number(value) if is_count else duration(value) or 0
    except ValueError:
        raise ValueError("a number of steps, or a time such as 30m") from None


def step_or_folder(value: Any) -> str:
    if isinstance(value, int):
        return str(whole_number(value))
    return values.places(os.fspath(values.path(value)))[0]


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(OptionSet):
    save_every: int | float | None = option(
        CHECKPOINTS,
        steps_or_duration,
        "N|TIME",
        "steps or time between them; 0 is none ({default:time})",
    )
    keep_checkpoints: int | None = option(
        CHECKPOINTS, whole_number, "N", "the newest so many ({default})"
    )
    resume: bool | None = option(
        CHECKPOINTS,
        flag,
        "",
        "continue from the newest one in DIR, with its options; or else start",
    )
    resume_from: str | None = option(
        CHECKPOINTS, step_or_folder, "STEP|FOLDER", "continue from this one instead"
    )
    allow_changes: bool | None = option(
        CHECKPOINTS, flag, "", "let a resumed run have another length or other AdamW options"
    )
    time_limit: float | None = python_option(
        CHECKPOINTS, duration, "TIME", "save and exit with 75 before this; 0 is none (Slurm's)"
    )

    def check(self) -> None:
        super().check()
        if self.time_limit and self.save_every == 0:
            raise UserError(
                "--time-limit stops at a checkpoint, and --save-every 0 forbids one. "
                "Leave one of them out."
            )
