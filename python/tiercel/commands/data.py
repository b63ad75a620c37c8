"""`tiercel data`."""

import json
from collections.abc import Iterator
from typing import Any

from tiercel import inspection
from tiercel.commands.parsing import Commands, add_json_flag, add_model_command
from tiercel.console.display import printable
from tiercel.console.streams import present
from tiercel.reporting.reporter import counted

BAR_WIDTH = 40
TARGET, DROPPED = "⟦{}⟧", "⟪{}⟫"


def declare(commands: Commands) -> None:
    parser = add_model_command(
        commands,
        "data",
        _run,
        inspection.InspectOptions,
        summary="count the data, show it as the model sees it, or prepare it",
        usage="MODEL DATA... [--show N] [--json] [--out DIR] [options]",
        data_help="files, folders or patterns of text, chats or token ids",
    )
    add_json_flag(parser)


def _run(model: str, data: list[str], as_json: bool, **options: object) -> None:
    facts = inspection.data(model, data, **options)
    if as_json:
        present(json.dumps(facts, indent=2))
        return
    lines = [*_counts(facts), "", *_histogram(facts["lengths"])]
    for example in facts.get("examples", []):
        lines += ["", *_example(example)]
    if "out" in facts:
        lines += ["", f"Saved {facts['out']}. Give it to `tiercel train` as DATA."]
    present(printable("\n".join(lines)))


def _counts(facts: dict[str, Any]) -> Iterator[str]:
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in facts["kinds"].items())
    rows = sum(source["rows"] for source in facts["sources"])
    epoch_rows = sum(source["epoch_rows"] for source in facts["sources"])
    fill = facts["tokens"] / max(rows * facts["seq_len"], 1)
    yield f"Records    {facts['records']:,} ({kinds}), the longest of {facts['longest']:,} tokens"
    yield f"Tokens     {facts['tokens']:,}, of which {facts['target_tokens']:,} are targets"
    if (dropped := facts.get("goldfish_tokens")) is not None:
        share = dropped / max(dropped + facts["target_tokens"], 1)
        emptied = counted(facts["goldfish_rows"], "row")
        yield f"Goldfish   drops {dropped:,} more ({share:.1%}), and empties {emptied}"
    yield f"Rows       {rows:,} of {facts['seq_len']:,} tokens, {fill:.0%} full"
    for number, source in enumerate(facts["sources"] if len(facts["sources"]) > 1 else [], 1):
        yield (
            f"           source {number}: {counted(source['rows'], 'row')}, "
            f"{source['epoch_rows'] / max(epoch_rows, 1):.0%} of an epoch, "
            f"seen {source['epoch_rows'] / max(source['rows'], 1):.1f} times"
        )
    lost = counted(facts["lost_target_tokens"], "target")
    yield f"Truncated  {counted(facts['truncated'], 'record')}, losing {lost}"
    yield f"Dropped    {counted(facts['dropped'], 'record')} without a target"
    if facts["skipped"]:
        yield f"Skipped    {counted(facts['skipped'], 'broken record')}"
    if facts["unread_columns"]:
        yield f"Not read   {', '.join(map(repr, facts['unread_columns']))}"


def _histogram(lengths: list[dict[str, int]]) -> Iterator[str]:
    yield f"{'Tokens up to':>13}{'Records':>13}"
    most = max(entry["records"] for entry in lengths)
    for entry in lengths:
        bar = "█" * -(-BAR_WIDTH * entry["records"] // most)
        yield f"{entry['up_to']:>13,}{entry['records']:>13,}  {bar}".rstrip()


def _example(example: dict[str, Any]) -> Iterator[str]:
    place = example["file"] + (f":{example['line']}" if example["line"] else "")
    legend = TARGET.format("targets")
    if any("goldfish" in stretch for stretch in example["stretches"]):
        legend += ", " + DROPPED.format("dropped by goldfish")
    yield f"── {place}, {counted(example['tokens'], 'token')}, {legend} ──"
    yield "".join(map(_marked, example["stretches"]))
    if rest := example["tokens"] - len(example["input_ids"]):
        fate = "cut off" if example["truncated"] else "in further rows"
        yield f"… and {counted(rest, 'more token')}, {fate}"


def _marked(stretch: dict[str, Any]) -> str:
    marks = DROPPED if "goldfish" in stretch else TARGET if stretch["target"] else "{}"
    return marks.format(stretch["text"])
