"""Whether smaller moments cost anything in a real fine-tune."""

import json
from pathlib import Path

from benchmarks import process
from benchmarks.bench import Bench, say
from benchmarks.engine import train_command
from benchmarks.peers.launch import call
from benchmarks.report import Table, at_most
from benchmarks.texts import name_of, read_texts

MODEL = "distilbert/distilgpt2"
FORMATS = ("fp32", "bf16", "int8")
ROW_LENGTH = 64
HELD_OUT_EVERY = 8


def held_out_losses(bench: Bench) -> list[Table]:
    steps, held_out_rows = (2, 2) if bench.smoke else (200, 64)
    training, held_out = _split(read_texts(bench.data), bench.folder)
    outs = [bench.folder / name for name in FORMATS]
    for out in outs:
        options = {"steps": steps, "batch_size": 1, "seq_len": ROW_LENGTH, "moments": out.name}
        options |= {"lr": 5e-5}
        say(process.output_of(train_command(MODEL, training, out, **options)).strip())
    sizes = {"rows": held_out_rows, "row_length": ROW_LENGTH}
    (answer,) = call(bench.folder, "held_out", models=[MODEL, *outs], data=held_out, **sizes)
    bench.log.append(answer)

    before, exact, *rounded = answer["losses"]
    rows = [
        {"Moments": "before training", "Held-out loss": f"{before:.4f}"},
        {"Moments": FORMATS[0], "Held-out loss": f"{exact:.4f}"},
    ]
    rows += [
        {
            "Moments": name,
            "Held-out loss": f"{loss:.4f}",
            "Distance from fp32": at_most(abs(loss / exact - 1), 0.01, "{:.3%}"),
            "Share of fp32's gain": f"{(before - loss) / (before - exact):.1%}",
        }
        for name, loss in zip(FORMATS[1:], rounded, strict=True)
    ]
    title = f"Moments: {MODEL}, {steps} steps of {ROW_LENGTH} tokens"
    return [
        Table(title, rows, f"On {answer['tokens']:,} held-out tokens of {name_of(bench.data)}.")
    ]


def _split(texts: list[str], folder: Path) -> tuple[Path, Path]:
    """Whole records are held out."""
    training, held_out = folder / "training.jsonl", folder / "held-out.jsonl"
    with training.open("w") as trained, held_out.open("w") as held:
        for index, text in enumerate(texts):
            print(json.dumps({"text": text}), file=trained if index % HELD_OUT_EVERY else held)
    return training, held_out
