"""The data on which training measures its progress."""

from dataclasses import dataclass

from tiercel.errors import UserError
from tiercel.options import values
from tiercel.options.base import OptionSet, option, python_option

HELD_OUT = "held-out loss"


@dataclass(frozen=True, kw_only=True)
class HeldOutOptions(OptionSet):
    eval_data: list[str] | None = python_option(
        HELD_OUT, values.places, "DATA", "data to evaluate on; repeat it for more"
    )
    holdout: float | None = option(
        HELD_OUT, values.real_number, "SHARE", "of DATA to evaluate on and not train on, as 0.05"
    )
    eval_every: int | None = option(
        HELD_OUT, values.whole_number, "N", "steps between evaluations (only at the start and end)"
    )

    def check(self) -> None:
        super().check()
        if self.eval_data and self.holdout:
            raise UserError("--eval-data and --holdout both say what to evaluate on. Give one.")
