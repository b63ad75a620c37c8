"""Whether time and memory grow faster than the files, the row groups or the bytes of a record."""

import json
import re
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.bench import MIB, Bench, say
from benchmarks.engine import memory_option, train_command
from benchmarks.process import Child, peak_resident_bytes, started
from benchmarks.report import Table, at_most
from benchmarks.shapes import Shape

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = Shape("llama", 1, 32, 64, 2, 2, 49152)
"""So small that the data decides the cost."""
FIRST_BUDGET = 64 * MIB
POLL_SECONDS = 0.01
PROSE = "".join(topics.values()).encode("ascii", "ignore").decode()
SHORT_CHARS = 200


@dataclass(frozen=True)
class Run:
    name: str
    budget_bytes: int
    """What the refusal of FIRST_BUDGET named."""
    peak_bytes: int
    cpu_seconds: float


def _text(number: int, chars: int = SHORT_CHARS) -> str:
    start = number * SHORT_CHARS % (len(PROSE) // 2)
    return PROSE[start : start + chars]


def _files(folder: Path, count: int) -> None:
    for number in range(count):
        (folder / f"{number:06}.txt").write_text(_text(number))


def _row_groups(folder: Path, count: int) -> None:
    _parquet(folder, {"text": [_text(row) for row in range(10 * count)]}, 10)


def _unread_column(folder: Path, size: int) -> None:
    rows = range(5000)
    notes = [_text(row, size // len(rows)) for row in rows]
    _parquet(folder, {"text": list(map(_text, rows)), "notes": notes}, len(rows))


def _parquet(folder: Path, columns: dict[str, list[str]], group_rows: int) -> None:
    import pyarrow
    from pyarrow import parquet

    parquet.write_table(pyarrow.table(columns), folder / "a.parquet", row_group_size=group_rows)


def _record(folder: Path, size: int) -> None:
    text = (PROSE * (size // len(PROSE) + 1))[:size]
    (folder / "a.jsonl").write_text(json.dumps({"text": text}) + "\n")


Writer = Callable[[Path, int], None]
INPUTS: dict[str, tuple[Writer, int]] = {
    "files in a folder": (_files, 15_000),
    "row groups of Parquet": (_row_groups, 2_000),
    "bytes in one record": (_record, 4 * 10**6),
    "bytes in an unread column": (_unread_column, 50 * 10**6),
}


def tenfold_inputs(bench: Bench) -> list[Table]:
    from huggingface_hub import hf_hub_download

    model = bench.folder / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(MODEL.config()))
    (model / "tokenizer.json").symlink_to(hf_hub_download(TOKENIZER, "tokenizer.json"))

    least = _measure(bench, model, "10 files in a folder", _files, 10)
    rows = [_row(least)]
    for unit, (write, usual) in INPUTS.items():
        count = usual // 100 if bench.smoke else usual
        small, large = (
            _measure(bench, model, f"{n:,} {unit}", write, n) for n in (count, 10 * count)
        )
        growth = {
            "Time grew": at_most(large.cpu_seconds / small.cpu_seconds, 10, "{:.1f}x"),
            "Memory grew": at_most(large.peak_bytes / small.peak_bytes, 10, "{:.2f}x"),
        }
        rows += [_row(small), _row(large) | growth]
    return [Table("One training step of a tiny model, at the budget that a refusal names", rows)]


def _measure(bench: Bench, model: Path, name: str, write: Writer, count: int) -> Run:
    with bench.scratch() as data, bench.scratch() as folder:
        write(data, count)
        refused, _, _ = _train(model, data, folder, FIRST_BUDGET)
        if not (figure := re.search(r"at\s+least\s+--memory\s+(\d+)MiB", refused.output())):
            raise refused.failure()
        budget_bytes = int(figure[1]) * MIB
        trained, peak_bytes, cpu_seconds = _train(model, data, folder, budget_bytes)
        if trained.process.returncode != 0:
            raise trained.failure()
    run = Run(name, budget_bytes, peak_bytes, cpu_seconds)
    say(f"{name}: {cpu_seconds:.1f} s of CPU time, {peak_bytes / MIB:.0f} MiB")
    bench.log.append(run)
    return run


def _train(model: Path, data: Path, folder: Path, budget_bytes: int) -> tuple[Child, int, float]:
    """With its peak and its CPU time, which other programs on the machine change little."""
    step = {"from_scratch": True, "steps": 1, "batch_size": 1, "seq_len": 64, "threads": 1}
    command = train_command(model, data, folder / "out", memory=memory_option(budget_bytes), **step)
    before, peak_bytes = _cpu_seconds(), 0
    with started(command, folder / "log", {"TIERCEL_CACHE": str(folder / "cache")}) as child:
        while child.process.poll() is None:
            peak_bytes = max(peak_bytes, peak_resident_bytes(child.process.pid))
            time.sleep(POLL_SECONDS)
    return child, peak_bytes, _cpu_seconds() - before


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _row(run: Run) -> dict[str, str]:
    return {
        "Input": run.name,
        "CPU seconds": f"{run.cpu_seconds:.1f}",
        "Peak": at_most(run.peak_bytes / MIB, run.budget_bytes / MIB, "{:.0f} MiB"),
    }
