"""Whether a run that is given no options teaches a real model the file."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmarks import identity, process
from benchmarks.bench import Bench, say
from benchmarks.engine import TIERCEL, flags, train_command
from benchmarks.instructions import instructions
from benchmarks.report import Table, at_least, at_most

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES: dict[str, dict[str, object]] = {"In full": {}, "LoRA of rank 16": {"lora": 16}}
SWEPT = {"lr": "Rate", "batch_size": "Rows in a step", "epochs": "Epochs"}
RECORDS = 300
ANSWER_TOKENS = 24


def name_and_maker(bench: Bench) -> list[Table]:
    data = _write_records(bench.folder / "identity.jsonl", identity.CHATS)
    questions = [*identity.UNSEEN, *identity.UNRELATED][: 1 if bench.smoke else None]
    answers = {"Before": {question: _answer(MODEL, question) for question in questions}}
    for mode, options in MODES.items():
        with bench.scratch() as out:
            _train(bench, data, out, options | ({"steps": 1} if bench.smoke else {}))
            answers[mode] = {question: _answer(out, question) for question in questions}

    rows = [
        {"Question": question} | {heading: given[question] for heading, given in answers.items()}
        for question in questions
    ]
    right = {
        mode: at_least(_count_right(answers[mode]), len(identity.UNSEEN), "{}") for mode in MODES
    }
    rows.append({"Question": "Right about itself"} | right)
    title = f"Defaults: {MODEL} learns a name and a maker from {len(identity.CHATS)} chats"
    return [Table(title, rows, "No chat asks these questions. The answers are greedy.")]


def _count_right(answers: Mapping[str, str]) -> int:
    return sum(
        all(word in answers.get(question, "") for word in words)
        for question, words in identity.UNSEEN.items()
    )


def beside_a_sweep(bench: Bench) -> list[Table]:
    data = bench.data
    if data is None or bench.smoke:
        records = instructions(5 if bench.smoke else RECORDS)
        data = _write_records(bench.folder / "docstrings.jsonl", records)
    return [_sweep(bench, data, mode) for mode in MODES]


def _sweep(bench: Bench, data: Path, mode: str) -> Table:
    """Tries other rates, larger steps at a rate that suits them, and more epochs."""

    def run(**options: object) -> dict[str, Any]:
        with bench.scratch() as out:
            shortened = {"epochs": 0.1} if bench.smoke else {}
            return _train(bench, data, out, MODES[mode] | {"holdout": 0.2} | options | shortened)

    default = run()
    same = {name: default[name] for name in ("seq_len", *SWEPT)} | {"warmup": 0.05}
    changes = [
        {"lr": default["lr"] / 2},
        {"lr": default["lr"] * 2},
        {"batch_size": default["batch_size"] * 4, "lr": default["lr"] * 2},
        {"epochs": default["epochs"] * 2},
    ]
    runs = [default, *(run(**same | change) for change in changes[: 1 if bench.smoke else None])]
    rows = [
        {heading: f"{each[name]:g}" for name, heading in SWEPT.items()}
        | {"Steps": str(each["steps"]), "Last held-out loss": f"{each['after']:.4f}"}
        for each in runs
    ]
    excess = default["after"] / min(each["after"] for each in runs) - 1
    rows[0]["The default, above the best"] = at_most(excess, 0.02, "{:.2%}")
    note = f"A fifth is held out, with a loss of {default['before']:.4f} before training."
    return Table(f"Defaults beside a sweep: {MODEL} on {data.name}. {mode}", rows, note)


def _train(bench: Bench, data: Path, out: Path, options: Mapping[str, object]) -> dict[str, Any]:
    """The run's plan, with its held-out loss `before` and `after`."""
    say(process.output_of(train_command(MODEL, data, out, **options)).strip())
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    run: dict[str, Any] = json.loads((out / "plan.json").read_text())
    run |= {"before": steps[0].get("initial_eval_loss"), "after": steps[-1].get("eval_loss")}
    bench.log.append(run)
    return run


def _answer(model: object, question: str) -> str:
    options = flags(prompt=question, max_tokens=ANSWER_TOKENS, device="cpu")
    return " ".join(process.output_of([*TIERCEL, "generate", model, *options]).split())


def _write_records(file: Path, records: Iterable[object]) -> Path:
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file
