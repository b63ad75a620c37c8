"""Keeps a command inside --memory until the engine takes over and plans its own.

needs.py knows what each stage takes. One that finds no room raises Shortage, which
preparing/work.py turns into the command's one refusal, with a budget that does for all stages.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tiercel import _engine
from tiercel.errors import UserError
from tiercel.memory.needs import PIECE_BYTES, Need


class Shortage(UserError):
    def __init__(self, need: Need, total_bytes: int) -> None:
        super().__init__(
            f"{need.purpose} takes {_engine.format_bytes(need.bytes)} of memory, more than is "
            "left. Close other programs, or raise --memory or the container's limit."
        )
        self.need = need
        self.total_bytes = total_bytes
        """The budget that would have done so far."""


class Budget:
    def __init__(
        self, limit_bytes: int | None, others_bytes: int = 0, host_ranks: int | None = None
    ) -> None:
        """Under a launcher, the job's `host_ranks` run already, and the others hold so much."""
        self.limit_bytes = limit_bytes
        self.host_ranks = host_ranks
        self.give_way: Callable[[int], None] | None = None
        """While text is tokenized, shrinks its batches so that this many bytes stay spare."""
        self._others_bytes = others_bytes
        self._ram_files: list[Path] = []

    def count_file(self, path: Path) -> bool:
        """Returns whether it is in RAM. If so it counts from now on, at the size that it has."""
        if in_ram := _engine.is_in_ram(path):
            self._ram_files.append(path)
        return in_ram

    def forget_file(self, path: Path) -> None:
        self._ram_files.remove(path)

    def file_bytes(self) -> int:
        total = 0
        for path in self._ram_files:
            with suppress(OSError):
                total += path.stat().st_size
        return total

    def used_bytes(self) -> int:
        return self._others_bytes + _engine.resident_bytes() + self.file_bytes()

    def spare_bytes(self) -> int:
        """How much the process may still grow. It is negative past the limit."""
        free_bytes = _engine.available_memory_bytes()
        if self.limit_bytes is None:
            return free_bytes
        return min(self.limit_bytes - self.used_bytes(), free_bytes)

    def has_room(self, need: Need) -> bool:
        if self.give_way is None:
            return need.bytes <= self.spare_bytes()
        self.give_way(need.bytes + PIECE_BYTES)
        return need.bytes + PIECE_BYTES <= self.spare_bytes()

    def admit(self, need: Need) -> None:
        if not self.has_room(need):
            raise self.shortage(need)

    def shortage(self, need: Need) -> Shortage:
        beside = 0 if self.give_way is None else PIECE_BYTES
        return Shortage(need, self.used_bytes() + need.bytes + beside)
