"""The time and memory that a chat template may take, far above what real ones need."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from tiercel import _engine
from tiercel.dataset.records import Unsupported
from tiercel.errors import UserError
from tiercel.memory.budget import Budget

Result = TypeVar("Result")


class Limits(NamedTuple):
    seconds: float
    """Of the calling thread's CPU time."""
    mib: int


COMPILING = Limits(seconds=3, mib=64)
RENDERING = Limits(seconds=2, mib=16)
# A large chat gets more, by the characters of its texts and the number of its values.
BYTES_PER_CHAR, BYTES_PER_VALUE = 64, 2048
SECONDS_PER_CHAR, SECONDS_PER_VALUE = 1e-6, 1e-2


class OverLimit(Unsupported, UserError):
    """Never skipped, since each further record would take as long to fail."""


class Guard:
    def __init__(self, name: str, budget: Budget) -> None:
        """`name` says which template it is, as in "the chat template of MODEL"."""
        self._name = name
        self._budget = budget
        self._stuck = self._refusal("is stuck in one operation, past its limit of CPU time")
        self._stuck = self._stuck.encode(errors="backslashreplace").decode()

    def compile(self, work: Callable[[], Result]) -> Result:
        return self._call_within_budget(work, COMPILING, "to compile")

    def render(self, work: Callable[[], Result], chat: object) -> Result:
        try:
            return self._call(work, RENDERING, "for one chat")
        except OverLimit:
            # Measuring each chat beforehand would cost as much as rendering it.
            if (limits := _limits_for(chat)) == RENDERING:
                raise
        return self._call_within_budget(work, limits, "for a chat of this size")

    def _call_within_budget(
        self, work: Callable[[], Result], limits: Limits, purpose: str
    ) -> Result:
        """The budget has set aside the usual limit of memory. More is given only if it is spare."""
        if (mib := max(self._budget.spare_bytes() >> 20, RENDERING.mib)) < limits.mib:
            limits, purpose = limits._replace(mib=mib), f"{purpose} within this --memory"
        return self._call(work, limits, purpose)

    def _call(self, work: Callable[[], Result], limits: Limits, purpose: str) -> Result:
        try:
            return _engine.call_within(work, limits.seconds, limits.mib << 20, self._stuck)
        except TimeoutError:
            fault = f"takes more than its limit of {limits.seconds:,} s of CPU time {purpose}"
        except MemoryError:
            fault = f"takes more than its limit of {limits.mib:,} MiB of memory {purpose}"
        except RecursionError:
            fault = f"nests its calls or values past Python's limit of recursion {purpose}"
        raise OverLimit(self._refusal(fault))

    def _refusal(self, fault: str) -> str:
        return f"{self._name} {fault}. Mend it, or give another --chat-template."


def _limits_for(chat: object) -> Limits:
    chars = values = 0
    waiting: list[Any] = [chat]
    while waiting:
        values += 1
        if isinstance(value := waiting.pop(), str):
            chars += len(value)
        elif isinstance(value, dict):
            chars += sum(len(str(key)) for key in value)
            waiting += value.values()
        elif isinstance(value, list | tuple):
            waiting += value
    seconds = math.ceil(chars * SECONDS_PER_CHAR + values * SECONDS_PER_VALUE)
    mib = math.ceil((chars * BYTES_PER_CHAR + values * BYTES_PER_VALUE) / 2**20)
    return Limits(max(seconds, RENDERING.seconds), max(mib, RENDERING.mib))
