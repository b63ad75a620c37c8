"""What to train, for how long, and where the result goes."""

from dataclasses import dataclass
from pathlib import Path

from tiercel.options import values
from tiercel.options.base import OptionSet, choice, option
from tiercel.options.values import flag, path, real_number, whole_number

RUN = "the run"


@dataclass(frozen=True, kw_only=True)
class RunOptions(OptionSet):
    out: Path = option(RUN, path, "DIR", "folder for the model, which train needs")
    overwrite: bool | None = option(RUN, flag, "", "replace a model or other files in DIR")
    from_scratch: bool | None = option(RUN, flag, "", "start from random weights")
    steps: int | None = option(RUN, whole_number, "N", "optimizer steps; the data repeats")
    epochs: float | None = option(RUN, real_number, "E", "passes over the data (from its size)")
    seq_len: int | None = option(RUN, whole_number, "L", "tokens in a row (from the data)")
    batch_size: int | None = option(
        RUN, whole_number, "B", "rows in a step, over all ranks (from the data)"
    )
    seed: int | None = option(RUN, values.seed, "N", "for shuffling and random weights ({default})")
    no_shuffle: bool | None = option(RUN, flag, "", "keep the order of the data")
    router_loss: float | None = option(
        RUN, real_number, "C", "weight of experts' load balancing (as config.json asks)"
    )
    precision: str | None = choice(
        RUN, "arithmetic; master weights are fp32 (bf16, if the model bears it)"
    )
    save_dtype: str | None = choice(RUN, "of the saved weights (the input's)")
    trace: Path | None = option(RUN, path, "FILE", "write a timeline for Perfetto")
