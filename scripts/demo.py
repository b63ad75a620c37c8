"""The two ends of `make demo`: writes its data, and compares the model before and after."""

import json
import sys
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import tiercel
from tiercel.console.display import printable

SHORTEST_PARAGRAPH_CHARS = 200
LEAST_SHARE_OF_LETTERS = 0.72
PROMPT = "When an exception is raised,"
SAMPLING = {"max_tokens": 48, "temperature": 0.7, "top_k": 20, "memory": "768MiB"}


def write_data(file: str) -> None:
    """The prose of Python's language reference, a paragraph in each record and none twice."""
    paragraphs = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    lines = [
        json.dumps({"text": text}) + "\n"
        for text in sorted(paragraphs)
        if len(text) >= SHORTEST_PARAGRAPH_CHARS
        and sum(map(str.isalpha, text)) >= LEAST_SHARE_OF_LETTERS * len(text)
    ]
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("".join(lines))


def compare(model: str, tuned: str) -> None:
    steps = [json.loads(line) for line in Path(tuned, "metrics.jsonl").read_text().splitlines()]
    losses = {"Before": steps[0]["initial_eval_loss"], "After": steps[-1]["eval_loss"]}
    samples = [tiercel.generate(name, PROMPT, on_text=None, **SAMPLING) for name in (model, tuned)]
    for (when, loss), sample in zip(losses.items(), samples, strict=True):
        text = " ".join(printable(PROMPT + sample.text).split())
        print(f"\n{when}: held-out loss {loss:.3f}")
        print(textwrap.indent(textwrap.fill(text, 76), "  "))
    print(f"\nThe model is in {tuned}, and its chart is {tuned}/loss.svg.")


if __name__ == "__main__":
    if sys.argv[1] == "data":
        write_data(*sys.argv[2:])
    else:
        compare(*sys.argv[2:])
