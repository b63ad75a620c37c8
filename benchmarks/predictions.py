"""Runs `tiercel plan` for a shape on a cluster."""

import json
from collections.abc import Mapping
from typing import Any

from benchmarks import process
from benchmarks.bench import Bench
from benchmarks.engine import TIERCEL, flags
from benchmarks.shapes import Shape

ROW_LENGTH = 2048


def gpt(layers: int, hidden: int, heads: int) -> Shape:
    return Shape("gpt2", layers, hidden, 4 * hidden, heads, heads, 51200)


def predict(
    bench: Bench, shape: Shape, environment: Mapping[str, str] | None = None, **options: object
) -> dict[str, Any]:
    """A smoke test keeps just two layers."""
    config = (shape.with_layers(2) if bench.smoke else shape).config()
    if shape.family == "gpt2":
        config["n_positions"] = ROW_LENGTH
    return predict_for(bench, config, options, environment)


def predict_for(
    bench: Bench,
    config: Mapping[str, object],
    options: Mapping[str, object],
    environment: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    with bench.scratch() as folder:
        (folder / "config.json").write_text(json.dumps(config))
        command = [*TIERCEL, "plan", folder, "--json", *flags(**{"seq_len": ROW_LENGTH, **options})]
        plan: dict[str, Any] = json.loads(process.output_of(command, environment))
    bench.log.append(plan)
    return plan


def grid_of(plan: Mapping[str, Any]) -> str:
    return ",".join(map(str, plan["grid"]))
