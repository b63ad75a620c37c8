"""An epoch of chats of real lengths on a real model, beside TRL's `SFTTrainer`."""

import json
import math
import os
import random
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks import process, texts
from benchmarks.bench import Bench, say
from benchmarks.engine import train_command
from benchmarks.peers.launch import call, survey
from benchmarks.report import Table, at_least
from benchmarks.suite.speed import HELD_TO_AVX2

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 16
MEDIAN_QUESTION_WORDS = 150
MEDIAN_ANSWER_WORDS = 40


@dataclass(frozen=True)
class Epoch:
    contender: str
    steps: int
    tokens: int
    """Of all steps but the first, like the next. That one warms the caches."""
    seconds: float

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


def beside_trl(bench: Bench) -> list[Table]:
    return _compare(bench, "An epoch of chats", records=24)


def beside_trl_on_avx2(bench: Bench) -> list[Table]:
    with patch.dict(os.environ, HELD_TO_AVX2):
        return _compare(bench, "An epoch of chats, held to AVX2", records=12)


def _compare(bench: Bench, title: str, records: int) -> list[Table]:
    records = 6 if bench.smoke else records
    found = survey(bench)
    target = 2 if found.precision == "bf16" else 1.7
    rows = []
    with bench.scratch() as folder:
        data = _write_chats(folder / "chats.jsonl", records, texts.read_texts(bench.data))
        for name, rank in (("In full", 0), (f"LoRA of rank {RANK}", RANK)):
            ours, theirs = [], []
            for _ in bench.rounds(3):
                ours.append(_run_tiercel(bench, data, rank))
                in_a_step = math.ceil(records / ours[0].steps)
                theirs.append(_run_trl(bench, data, rank, in_a_step, found.precision))
                bench.log.extend([ours[-1], theirs[-1]])
                say(f"{name}: {ours[-1]}, {theirs[-1]}")
            ratio = _speed(ours) / _speed(theirs)
            rows.append(
                {
                    "Training": name,
                    "Steps": f"{ours[0].steps}, and TRL {theirs[0].steps}",
                    "Tiercel, tokens/s": _describe(ours),
                    "TRL, tokens/s": _describe(theirs),
                    "Speed beside TRL": at_least(ratio, target, "{:.2f}x"),
                }
            )
    return [Table(f"{title}: {records} records, {MODEL}", rows, found.explain_precision())]


def _speed(epochs: list[Epoch]) -> float:
    return median(epoch.tokens_per_second for epoch in epochs)


def _describe(epochs: list[Epoch]) -> str:
    speeds = [epoch.tokens_per_second for epoch in epochs]
    return f"{_speed(epochs):,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})"


def _write_chats(path: Path, count: int, sources: list[str]) -> Path:
    """Runs of real words, in log-normal lengths."""
    words = " ".join(sources).split()
    generator = random.Random(0)

    def turn(role: str, median_words: int) -> list[dict[str, str]]:
        length = math.ceil(generator.lognormvariate(math.log(median_words), 0.5))
        start = generator.randrange(max(1, len(words) - length))
        return [{"role": role, "content": " ".join(words[start : start + length])}]

    with path.open("w") as file:
        for _ in range(count):
            question = turn("user", MEDIAN_QUESTION_WORDS)
            answer = turn("assistant", MEDIAN_ANSWER_WORDS)
            print(json.dumps({"prompt": question, "completion": answer}), file=file)
    return path


def _run_tiercel(bench: Bench, data: Path, rank: int) -> Epoch:
    """With its defaults, but for the one epoch."""
    with bench.scratch() as folder:
        adapter = {"lora": rank} if rank else {}
        process.output_of(train_command(MODEL, data, folder / "out", epochs=1, **adapter))
        lines = (folder / "out" / "metrics.jsonl").read_text().splitlines()
    timed = [json.loads(line) for line in lines[1:]]
    tokens, seconds = (sum(step[key] for step in timed) for key in ("tokens", "seconds"))
    return Epoch("Tiercel", len(lines), tokens, seconds)


def _run_trl(bench: Bench, data: Path, rank: int, in_a_step: int, precision: str) -> Epoch:
    with bench.scratch() as folder:
        request = {"lora_rank": rank, "records_in_a_step": in_a_step, "precision": precision}
        (answer,) = call(folder, "sft", 1, model=MODEL, data=data, **request)
    (start, tokens_before), (end, tokens) = answer["marks"][1], answer["marks"][-1]
    return Epoch("TRL", len(answer["marks"]) - 1, tokens - tokens_before, end - start)
