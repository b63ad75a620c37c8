"""The goldfish loss."""

from dataclasses import dataclass

from tiercel.options.base import OptionSet, option
from tiercel.options.values import whole_number

MEMORIZATION = "memorization"


@dataclass(frozen=True, kw_only=True)
class GoldfishOptions(OptionSet):
    goldfish: int | None = option(
        MEMORIZATION,
        whole_number,
        "K",
        "leave 1 in K targets out of the loss, such as {goldfish_one_in} (off)",
    )
    goldfish_context: int | None = option(
        MEMORIZATION, whole_number, "H", "the tokens before a target that decide it ({default})"
    )
