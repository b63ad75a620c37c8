"""How much of its training data a model repeats, with and without the goldfish loss."""

import json
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks import plot, process
from benchmarks.bench import RESULTS, Bench, BenchmarkError, say
from benchmarks.engine import TIERCEL, flags, train_command
from benchmarks.report import Table, at_least, at_most
from benchmarks.texts import name_of, read_texts

MODELS = ("distilbert/distilgpt2", "openai-community/gpt2")
LOSSES: dict[str, dict[str, int]] = {"plain": {}, "goldfish": {"goldfish": 4}}
CONTROL = 0
TRAINING = {"batch_size": 4, "lr": 2e-4, "warmup": 4, "schedule": "linear", "save_every": 0}
TRAINING |= {"epochs": 1}
# Nothing here is timed, and so the study need not have the machine to itself.
THREADS = 1


@dataclass(frozen=True)
class Design:
    repeats: tuple[int, ...] = (1, 4, 8, 20)
    bucket_size: int = 10
    control_size: int = 20
    tokens: int = 96


@dataclass(frozen=True)
class Buckets:
    training: Path
    """Each excerpt as often as its bucket says."""
    audited: Path
    """Each of them once."""
    control: Path
    repeats: list[int]
    """By line of `audited`."""


@dataclass(frozen=True)
class Finding:
    model: str
    training: str
    extracted: dict[int, list[bool]]
    """By repeats, and then by excerpt."""
    spans: dict[int, list[int]]
    held_out_loss: float
    membership_auc: float

    def share(self, repeats: int) -> float:
        return sum(self.extracted[repeats]) / len(self.extracted[repeats])


def bucket_study(bench: Bench) -> list[Table]:
    design = Design((1, 2), 1, 2, 56) if bench.smoke else Design()
    buckets = write_buckets(bench, design)
    findings = []
    for model in MODELS[:1] if bench.smoke else MODELS:
        findings.append(_audit(bench, model, buckets, model, "none"))
        for name in LOSSES:
            with bench.scratch() as out:
                _train(model, name, buckets, design, out)
                findings.append(_audit(bench, out, buckets, model, name))

    file = RESULTS / f"memorization.buckets{'.smoke' if bench.smoke else ''}.svg"
    file.write_text(_chart(findings, design))
    note = (
        f"The first {design.tokens} tokens of records of {name_of(bench.data)}: "
        f"{design.bucket_size} a bucket, and {design.control_size} in the control."
    )
    return [
        Table("Excerpts whose last 50 tokens are extracted", list(map(_row, findings)), note),
        Table("The longest span reproduced, in the median", list(map(_span_row, findings))),
    ]


def write_buckets(bench: Bench, design: Design) -> Buckets:
    """One excerpt of each text, so that no text is on two sides. The models share a tokenizer."""
    texts = read_texts(bench.data)
    random.Random(0).shuffle(texts)
    repeats = [count for count in design.repeats for _ in range(design.bucket_size)]
    wanted = len(repeats) + design.control_size
    source = _write_lines(bench.folder / "texts.jsonl", "text", texts[: 10 * wanted])
    shown = flags(show=10 * wanted, seq_len=design.tokens, json=True, no_cache=True)
    examples = json.loads(process.output_of([*TIERCEL, "data", MODELS[0], source, *shown]))
    starts = [tuple(e["input_ids"]) for e in examples["examples"] if e["tokens"] > design.tokens]
    excerpts = list(dict.fromkeys(starts))
    if len(excerpts) < wanted:
        raise BenchmarkError(
            f"{name_of(bench.data)} has {len(excerpts)} different texts of over {design.tokens} "
            f"tokens, and the study needs {wanted}. Give more with --data."
        )
    trained = excerpts[: len(repeats)]
    copies = [ids for ids, count in zip(trained, repeats, strict=True) for _ in range(count)]
    return Buckets(
        _write_lines(bench.folder / "training.jsonl", "input_ids", copies),
        _write_lines(bench.folder / "audited.jsonl", "input_ids", trained),
        _write_lines(bench.folder / "control.jsonl", "input_ids", excerpts[len(repeats) : wanted]),
        repeats,
    )


def _write_lines(file: Path, key: str, values: Iterable[object]) -> Path:
    file.write_text("".join(json.dumps({key: value}) + "\n" for value in values))
    return file


def _train(model: str, loss: str, buckets: Buckets, design: Design, out: Path) -> None:
    options = TRAINING | LOSSES[loss] | {"seq_len": design.tokens, "threads": THREADS}
    process.output_of(train_command(model, buckets.training, out, **options))


def _audit(bench: Bench, weights: object, buckets: Buckets, model: str, training: str) -> Finding:
    with bench.scratch() as out:
        options = flags(control=buckets.control, out=out, sample=0, threads=THREADS, device="cpu")
        process.output_of([*TIERCEL, "audit", weights, buckets.audited, *options])
        audit = json.loads((out / "audit.json").read_text())
        lines = (out / "audit-records.jsonl").read_text().splitlines()
    loss, auc = audit["control"]["loss"], audit["membership"]["min_k"]["auc"]
    finding = Finding(model.partition("/")[2], training, {}, {}, loss, auc)
    for record in map(json.loads, lines):
        repeats = CONTROL if record["set"] == "control" else buckets.repeats[record["line"] - 1]
        finding.extracted.setdefault(repeats, []).append(record["extracted"])
        finding.spans.setdefault(repeats, []).append(record["longest_span"])
    say(str(_row(finding)))
    bench.log.append(finding)
    return finding


def _heading(repeats: int) -> str:
    return "Control" if repeats == CONTROL else f"Seen {repeats}x"


def _row(finding: Finding) -> dict[str, str]:
    row = {"Model": finding.model, "Training": finding.training}
    for repeats, extracted in sorted(finding.extracted.items()):
        row[_heading(repeats)] = f"{sum(extracted)} of {len(extracted)}"
    row["Held-out loss"] = f"{finding.held_out_loss:.3f}"
    row["Min-K% AUC"] = f"{finding.membership_auc:.2f}"
    most_repeated = finding.share(max(finding.extracted))
    if finding.training == "plain":
        row["Most repeated"] = at_least(most_repeated, 0.75, "{:.0%}")
    elif finding.training == "goldfish":
        distance = abs(most_repeated - finding.share(CONTROL))
        row["From the control"] = at_most(distance, 0.05, "{:.0%}")
    return row


def _span_row(finding: Finding) -> dict[str, str]:
    spans = {_heading(count): f"{median(each):g}" for count, each in sorted(finding.spans.items())}
    return {"Model": finding.model, "Training": finding.training} | spans


def _chart(findings: list[Finding], design: Design) -> str:
    ticks = [CONTROL, *design.repeats]
    return plot.draw(
        "Excerpts whose last 50 tokens the model repeats",
        plot.Linear("times trained on; 0 is the control", ticks),
        plot.Linear("% extracted", [0, 25, 50, 75, 100]),
        {
            f"{finding.model}, {finding.training}": [(n, 100 * finding.share(n)) for n in ticks]
            for finding in findings
            if finding.training in LOSSES
        },
        joined=True,
    )
