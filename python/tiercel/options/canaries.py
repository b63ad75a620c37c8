"""The secrets that training plants for an audit to look for."""

from dataclasses import dataclass
from typing import Any

from tiercel.errors import UserError
from tiercel.options.base import OptionSet, python_option
from tiercel.options.values import whole_number

CANARIES = "canaries, for `tiercel audit`"


def _counts(value: Any) -> list[int]:
    items = value.split(",") if isinstance(value, str) else value
    try:
        return sorted({*map(whole_number, items if isinstance(items, list | tuple) else [items])})
    except ValueError:
        raise ValueError("whole numbers, such as 1,4,16") from None


@dataclass(frozen=True, kw_only=True)
class CanaryOptions(OptionSet):
    canaries: int | None = python_option(
        CANARIES, whole_number, "N", "random secrets to plant for each repeat count (none)"
    )
    canary_repeats: list[int] | None = python_option(
        CANARIES, _counts, "R1,R2,...", "how often they recur in the data ({default})"
    )

    def check(self) -> None:
        super().check()
        if self.canary_repeats is not None and not self.canaries:
            raise UserError("--canary-repeats goes with --canaries N. Add it, as --canaries 4.")
