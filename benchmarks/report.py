"""Tables for people, and JSON for the record."""

import json
import platform
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from benchmarks.bench import GIB, ROOT
from benchmarks.engine import TIERCEL
from benchmarks.process import kernel_counts, output_of

PEER_PACKAGES = ("torch", "transformers", "deepspeed", "trl")


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[dict[str, str]]
    """Cells by their column's heading. A row may leave some out."""
    note: str = ""

    def markdown(self) -> str:
        headings = list(dict.fromkeys(heading for row in self.rows for heading in row))
        cells = [[row.get(heading, "") for heading in headings] for row in self.rows]
        lines = [f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *cells)]
        return "\n\n".join(filter(None, [f"### {self.title}", "\n".join(lines), self.note])) + "\n"


def gibibytes(count: float) -> str:
    return f"{count / GIB:.2f} GiB"


def at_least(value: float, target: float, form: str) -> str:
    """A figure beside its target. `form` is a format string such as "{:.0%}"."""
    verdict = "met" if value >= target else "MISSED"
    return f"{form.format(value)} (at least {form.format(target)}: {verdict})"


def at_most(value: float, target: float, form: str) -> str:
    verdict = "met" if value <= target else "MISSED"
    return f"{form.format(value)} (at most {form.format(target)}: {verdict})"


def peak_against_budget(peak_bytes: int, budget_bytes: float) -> str:
    return at_most(peak_bytes / GIB, budget_bytes / GIB, "{:.2f} GiB")


def describe_machine(disk: Path) -> dict[str, object]:
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": _commit(),
        "tiercel": json.loads(output_of([*TIERCEL, "doctor", "--json"])),
        "system": platform.platform(),
        "python": platform.python_version(),
        "peers": {name: installed.get(name) for name in PEER_PACKAGES},
        "memory_bytes": 1024 * kernel_counts("/proc/meminfo")["MemTotal"],
        "free_disk_bytes": shutil.disk_usage(disk).free,
        "load_average": Path("/proc/loadavg").read_text().split()[0],
    }


def _commit() -> str | None:
    if shutil.which("git") is None:
        return None
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


def save(file: Path, tables: Sequence[Table], machine: object, log: Sequence[object]) -> None:
    record = {"version": 1, "machine": machine, "tables": tables, "measurements": log}
    file.write_text(json.dumps(record, indent=1, default=vars) + "\n")
    file.with_suffix(".md").write_text("\n".join(table.markdown() for table in tables))
