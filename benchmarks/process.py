"""Starts contenders, and reads what the kernel counts of them."""

import os
import shlex
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.bench import ROOT, BenchmarkError

STOP_SECONDS = 60
LOG_TAIL_CHARACTERS = 3000


class Child:
    def __init__(self, process: subprocess.Popen[bytes], command: list[str], log: Path) -> None:
        self.process = process
        self._command = command
        self._log = log

    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def failure(self) -> BenchmarkError:
        return BenchmarkError(
            f"exit code {self.process.returncode} from {shlex.join(self._command)}\n"
            + self.output()[-LOG_TAIL_CHARACTERS:]
        )


def _variables(environment: Mapping[str, str] | None) -> dict[str, str]:
    """No benchmark looks for the credentials of a cloud machine."""
    return {**os.environ, "AWS_EC2_METADATA_DISABLED": "true", **(environment or {})}


@contextmanager
def started(
    command: Sequence[object], log: Path, environment: Mapping[str, str] | None = None
) -> Iterator[Child]:
    """The process is stopped on leaving, if it still runs."""
    words = list(map(str, command))
    with log.open("wb") as file:
        process = subprocess.Popen(
            words,
            cwd=ROOT,
            env=_variables(environment),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )
    try:
        yield Child(process, words, log)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        process.kill()
        process.wait()


def output_of(command: Sequence[object], environment: Mapping[str, str] | None = None) -> str:
    words = list(map(str, command))
    variables = _variables(environment)
    result = subprocess.run(words, cwd=ROOT, env=variables, capture_output=True, text=True)
    if result.returncode != 0:
        raise BenchmarkError(f"{shlex.join(words)} failed:\n{result.stderr}")
    return result.stdout


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def kernel_counts(file: str) -> dict[str, int]:
    """The numbers in a /proc file of `name: number` lines. A process that has ended has none."""
    try:
        lines = [line.replace(":", " ").split() for line in Path(file).read_text().splitlines()]
    except OSError:
        return {}
    return {words[0]: int(words[1]) for words in lines if words[1:] and words[1].isdigit()}


def peak_resident_bytes(pid: int) -> int:
    """The kernel's high-water mark. Unlike ru_maxrss, it inherits nothing from the parent."""
    return 1024 * kernel_counts(f"/proc/{pid}/status").get("VmHWM", 0)


def storage_bytes(pid: int) -> int:
    """Read from block devices and written to them, so far."""
    counts = kernel_counts(f"/proc/{pid}/io")
    return counts.get("read_bytes", 0) + counts.get("write_bytes", 0)


def preempted_seconds(pid: int) -> float:
    """How long its busiest threads, one for each core, have waited for a core, all together."""
    threads = []
    for file in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread has ended.
            running, waiting, _ = map(int, file.read_text().split())
            threads.append((running, waiting))
    return sum(waiting for _, waiting in sorted(threads)[-len(usable_cores()) :]) / 1e9


def family_of(pid: int) -> list[int]:
    """The process and its descendants."""
    parents = {
        int(name): kernel_counts(f"/proc/{name}/status").get("PPid")
        for name in os.listdir("/proc")
        if name.isdigit()
    }
    family = [pid]
    for member in family:
        family.extend(child for child, parent in parents.items() if parent == member)
    return family
