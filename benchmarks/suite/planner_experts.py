"""Planning for mixtures of experts: what it takes, and what keeping experts in place gains."""

import json
import time
from pathlib import Path

from benchmarks import process
from benchmarks.bench import MIB, Bench, say
from benchmarks.engine import TIERCEL, flags
from benchmarks.predictions import grid_of, predict_for
from benchmarks.report import Table, at_most

POLL_SECONDS = 0.01
ROW_LENGTH = 4096

MODELS: dict[str, dict[str, object]] = {
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    # The defaults of this family are that model's.
    "DeepSeek-V3": {"model_type": "deepseek_v3"},
}
# Ranks and rows. DeepSeek-V3's batch grew from 3,072 rows to 15,360, on 2,048 GPUs.
JOBS = {
    "Qwen3-30B-A3B": [(64, 1024), (512, 1024)],
    "DeepSeek-V3": [(2048, 3072), (2048, 15360)],
}


def _config(bench: Bench, model: str) -> dict[str, object]:
    return MODELS[model] | ({"num_hidden_layers": 4} if bench.smoke else {})


def _plan(folder: Path, options: dict[str, object]) -> tuple[float, int]:
    """The seconds and the peak of the whole command."""
    command = [*TIERCEL, "plan", folder, "--out", folder / "out", *flags(**options)]
    start, peak_bytes = time.monotonic(), 0
    with process.started(command, folder / "log", {"TIERCEL_CACHE": str(folder)}) as child:
        while child.process.poll() is None:
            peak_bytes = max(peak_bytes, process.peak_resident_bytes(child.process.pid))
            time.sleep(POLL_SECONDS)
        # Few disks hold such a model's state. That refusal comes when the plan has been made.
        if child.process.returncode != 0 and "of disk space to offload to" not in child.output():
            raise child.failure()
    return time.monotonic() - start, peak_bytes


def planning_time(bench: Bench) -> list[Table]:
    on_ranks: dict[str, object] = {"ranks": 2048, "batch_size": 15360, "seq_len": ROW_LENGTH}
    cases: list[tuple[str, dict[str, object]]] = [
        ("Qwen3-30B-A3B", {"cluster": "h100-server"}),
        ("Qwen3-30B-A3B", {"cluster": "gaming-pc"}),
        ("Qwen3-30B-A3B", {}),
        *(
            ("DeepSeek-V3", on_ranks | {"cluster": name})
            for name in ("alps", "perlmutter", "frontier")
        ),
    ]
    rows = []
    for model, options in cases[: 1 if bench.smoke else None]:
        with bench.scratch() as folder:
            (folder / "config.json").write_text(json.dumps(_config(bench, model)))
            seconds, peak_bytes = _plan(folder, options)
        rows.append(
            {
                "Model": model,
                "Options": " ".join(map(str, flags(**options))),
                "The whole command": at_most(seconds, 5, "{:.1f} s"),
                "Its peak": at_most(peak_bytes / MIB, 200, "{:.0f} MiB"),
            }
        )
    return [Table("Planning mixtures of experts, advice included", rows)]


def in_place(bench: Bench) -> list[Table]:
    cases = [
        (model, cluster, ranks, batch_rows)
        for model, jobs in JOBS.items()
        for cluster in ("alps", "perlmutter", "frontier")
        for ranks, batch_rows in jobs
    ]
    rows = []
    for model, cluster, ranks, batch_rows in cases[: 1 if bench.smoke else None]:
        job = {"cluster": cluster, "ranks": ranks, "batch_size": batch_rows, "seq_len": ROW_LENGTH}
        row = {"Model": model, "Cluster": cluster, "GPUs": f"{ranks:,}"}
        row["Tokens a GPU"] = f"{batch_rows * ROW_LENGTH // ranks:,}"
        for layout in ("gathered", "in-place"):
            plan = predict_for(bench, _config(bench, model), job | {"experts": layout})
            row[layout.capitalize()] = f"{plan['step_seconds']:.1f} s on {grid_of(plan)}"
        row["Chosen"] = predict_for(bench, _config(bench, model), job).get("experts", "gathered")
        say(", ".join(row.values()))
        rows.append(row)
    return [Table("A predicted step with experts gathered, and with experts in place", rows)]
