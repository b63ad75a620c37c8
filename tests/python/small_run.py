"""A run that needs no PyTorch to set up, for tests of how its processes start and end."""

import json
import os
import signal
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

import jobs
import tiny
from measured import train_arguments

FOR_EVER = 10**6
beside_slurm = pytest.mark.skipif(
    "TIERCEL_TEST_SLURM" not in os.environ, reason="`make test-clusters` runs it"
)
"""For tests that need Slurm, or that sleep for too long to be in `make test`."""


@dataclass
class SmallRun:
    model: Path
    data: Path
    out: Path

    @staticmethod
    def make_inputs(folder):
        model = tiny.write_model(folder / "model", tiny.make_tokenizer("gpt2"))
        records = [{"text": tiny.PROSE[start : start + 200]} for start in range(0, 4000, 200)]
        return model, tiny.write_records(folder / "data.jsonl", records)

    def arguments(self, **options):
        usual = {"from_scratch": True, "steps": 2, "batch_size": 4, "seq_len": 32, "out": self.out}
        options = usual | {"device": "cpu", "no_cache": True} | options
        return [*map(str, train_arguments(self.model, self.data, **options))]

    def command(self, **options):
        return jobs.TIERCEL + self.arguments(**options)

    def plan(self):
        return json.loads((self.out / "plan.json").read_text())

    def steps_taken(self):
        metrics = self.out / "metrics.jsonl"
        return metrics.read_text().count("\n") if metrics.exists() else 0

    def saved_steps(self):
        return sorted(int(path.name[5:]) for path in self.out.glob("checkpoints/step-*[0-9]"))

    @contextmanager
    def training(self, command, **environment):
        """Gives the process, and all that descend from it, once a step has been taken."""
        with jobs.started(command, **environment) as process:
            jobs.wait_until(lambda: process.poll() is not None or self.steps_taken())
            assert process.poll() is None, process.stderr.read()
            family = jobs.family_of(process.pid)
            try:
                yield process, family
            finally:
                for orphan in filter(jobs.is_running, family):
                    os.kill(orphan, signal.SIGKILL)


def cpus_by_thread(process):
    return [os.sched_getaffinity(int(thread)) for thread in os.listdir(f"/proc/{process}/task")]
