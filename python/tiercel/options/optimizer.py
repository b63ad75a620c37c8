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
    min_lr: float | None = option(OPTIMIZER, real_number, "RATE", "where the schedule ends (0)")
    warmup: int | float | None = option(
        OPTIMIZER,
        steps_or_share,
        "N",
        "steps of rising rate, or a share as 0.03 (0.05; 0 with --lr)",
    )
    schedule: str | None = choice(OPTIMIZER, "cosine|linear|constant", "of the rate (cosine)")
    weight_decay: float | None = option(OPTIMIZER, real_number, "W", "not on biases or norms (0)")
    clip: float | None = option(OPTIMIZER, real_number, "NORM", "of the gradient; 0 is off (1)")
    betas: tuple[float, ...] | None = option(
        OPTIMIZER, several(2, real_number, "0.9,0.999"), "B1,B2", "moments' decay (0.9,0.999)"
    )
    eps: float | None = option(OPTIMIZER, real_number, "EPS", "added to the denominator (1e-8)")
    moments: str | None = choice(OPTIMIZER, "fp32|bf16|int8", "how moments are stored (fp32)")
