"""AdamW and its learning rate."""

from contextlib import suppress
from dataclasses import dataclass

from tiercel.options.base import OptionSet, choice, option
from tiercel.options.values import real_number, several, whole_number

OPTIMIZER = "AdamW"


def steps_or_share(value: object) -> int | float:
    with suppress(ValueError):
        return whole_number(value)
    with suppress(ValueError):
        if 0 <= (share := real_number(value)) < 1:
            return share
    raise ValueError("a whole number of steps, or a share of the run such as 0.03")


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(OptionSet):
    lr: float | None = option(
        OPTIMIZER, real_number, "RATE", "peak learning rate (from the model and the batch)"
    )
    min_lr: float | None = option(
        OPTIMIZER, real_number, "RATE", "where the schedule ends ({default})"
    )
    warmup: int | float | None = option(
        OPTIMIZER,
        steps_or_share,
        "N",
        "steps of rising rate, or a share as 0.03 ({default}; 0 with --lr)",
    )
    schedule: str | None = choice(OPTIMIZER, "of the rate ({default})")
    weight_decay: float | None = option(
        OPTIMIZER, real_number, "W", "not on biases or norms ({default})"
    )
    clip: float | None = option(
        OPTIMIZER, real_number, "NORM", "of the gradient; 0 is off ({default})"
    )
    betas: tuple[float, ...] | None = option(
        OPTIMIZER, several(2, real_number, "0.9,0.999"), "B1,B2", "moments' decay ({default})"
    )
    eps: float | None = option(
        OPTIMIZER, real_number, "EPS", "added to the denominator ({default})"
    )
    moments: str | None = choice(OPTIMIZER, "how moments are stored ({default})")
