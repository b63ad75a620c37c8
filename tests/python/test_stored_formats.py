"""The files of the first release open and go on, and what Tiercel writes keeps their keys.

tests/fixtures/write_release.py had that release write them, and record what it did next.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import jobs
import tiercel
from optimizers import assert_same_bits, train
from stored_formats import digest_of_tensors, figures_of
from tiercel.files import canary_lists
from tiercel.torch import AdamW

RELEASE = Path(__file__).parents[1] / "fixtures/first-release"
OUT = Path("out")
# Kernels sum in another order than they did, and than they do on another CPU.
TOLERANCE = {"fp32": 2e-5, "bf16": 5e-3}


def read(file):
    return json.loads(Path(file).read_text())


RUNS = read(RELEASE / "checkpoints.json")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    """The files name each other by relative paths, and some tests train on in place."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


def assert_same_figures(out, expected, precision="fp32"):
    figures, tolerance = figures_of(out), TOLERANCE[precision]
    assert figures["loss"] == pytest.approx(expected["loss"], rel=tolerance)
    assert figures["grad_norm"] == pytest.approx(expected["grad_norm"], rel=10 * tolerance)
    assert figures["lr"] == pytest.approx(expected["lr"], rel=1e-6)


def leaves(content, path=""):
    """Each plain value of some JSON by its path, such as `.paths.0.name`."""
    if not isinstance(content, dict | list):
        return {path: content}
    items = content.items() if isinstance(content, dict) else enumerate(content)
    return {at: leaf for key, item in items for at, leaf in leaves(item, f"{path}.{key}").items()}


def assert_keeps(now, released, varying=()):
    """Every value is still there and agrees. Those under `varying` only keep their type."""
    now = leaves(now)
    for path, value in leaves(released).items():
        assert type(now[path]) is type(value), path
        if not f"{path}.".startswith(tuple(f".{key}." for key in varying)):
            expected = pytest.approx(value, rel=1e-4) if isinstance(value, float) else value
            assert now[path] == expected, path


def resuming(name):
    """The options that are not given are those of the checkpoint."""
    model = f"models/{RUNS[name]['model']}"
    return {"model": model, "data": "ids.jsonl", "resume_from": f"checkpoints/{name}", "threads": 1}


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_goes_on_as_it_did(name):
    tiercel.train(out=OUT, ranks=1, **resuming(name))
    assert_same_figures(OUT, RUNS[name], RUNS[name]["options"]["precision"])


def test_checkpoints_of_two_ranks_go_on_with_their_grids(tmp_path):
    names = [name for name, run in RUNS.items() if "ranks" in run["options"]]
    calls = {name: resuming(name) | {"out": OUT / name} for name in names}
    errors = jobs.train_in_one_job(jobs.launcher(2), calls, tmp_path)
    assert errors == {"mistral-ranks": [None] * 2, "qwen2-lora-ranks": [None] * 2}
    for name in names:
        assert_same_figures(OUT / name, RUNS[name])
        assert read(OUT / name / "plan.json")["grid"] == RUNS[name]["options"]["grid"]


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_exports_the_same_tensors(name):
    tiercel.export(f"checkpoints/{name}", out=OUT)
    assert digest_of_tensors(OUT) == RUNS[name]["exported"]


@pytest.mark.parametrize("name", RUNS)
def test_a_new_checkpoint_describes_its_job_and_names_its_tensors_as_before(name):
    def tensors_in(folder):
        names = set()
        for file, sizes in read(folder / "manifest.json")["states"].items():
            rest = (folder / file).read_bytes()[sizes["data_bytes"] + sizes["choices_bytes"] :]
            for shard in rest[: sizes["index_bytes"]].splitlines():
                names.update(json.loads(shard)["tensors"])
        return names

    run = RUNS[name]
    tiercel.train(
        f"models/{run['model']}",
        "ids.jsonl",
        out=OUT,
        **run["options"] | {"ranks": 1, "grid": None},
    )
    now, released = OUT / "checkpoints/step-000002", Path("checkpoints", name)
    assert tensors_in(now) == tensors_in(released)
    settings = [read(folder / "manifest.json")["settings"] for folder in (now, released)]
    assert_keeps(*settings)
    assert_same_figures(OUT, run, run["options"]["precision"])


def test_a_checkpoint_goes_on_without_the_centring_that_a_new_run_gets():
    def centred_columns(out):
        return read(out / "checkpoints/step-000004/manifest.json")["settings"][
            "the centred columns"
        ]

    released, inputs = read("offset.json"), ("models/gpt2-offset", "ids.jsonl")
    tiercel.train(*inputs, out="new", **released["options"])
    tiercel.train(*inputs, out=OUT, resume_from="checkpoints/gpt2-offset", **released["options"])
    assert centred_columns(Path("new")).startswith("1:")
    assert not centred_columns(OUT)
    assert_same_figures(OUT, released, "bf16")


def test_a_token_file_keeps_its_records_its_mix_and_its_template():
    released = read("prepared.json")
    assert_keeps(tiercel.data("models/text", "prepared", seq_len=96, show=2), released["survey"])
    tiercel.train("models/text", "prepared", out=OUT, **released["options"])
    assert_same_figures(OUT, released)
    assert (OUT / "chat_template.jinja").read_text() == released["template"]


@pytest.mark.parametrize("moments", ["bf16", "int8"])
def test_an_optimizer_state_with_small_moments_goes_on(moments):
    """test_torch_adamw_state.py has one with fp32 moments."""
    released = torch.load("optimizers.pt", weights_only=True)[moments]
    optimizer = AdamW(map(torch.nn.Parameter, released["weights"]), moments=moments)
    optimizer.load_state_dict(released["state"])
    assert_same_bits(optimizer.state_dict()["state"], released["state"]["state"])
    assert_same_bits(train(optimizer, range(2, 4)), released["later_weights"])


def test_a_finished_run_is_known_by_its_record():
    options = read("tuned.json")["options"]
    shutil.rmtree("tuned/checkpoints")
    result = tiercel.train("models/text", "notes.jsonl", out="tuned", resume=True, **options)
    assert (result.had_finished, result.loss) == (True, read("tuned/tiercel-run.json")["loss"])
    assert digest_of_tensors(Path("tuned")) == digest_of_tensors(RELEASE / "tuned")


# What the planner chooses, measures or predicts.
PLANNED = """
    recipe step_seconds run_seconds flops_per_second bottleneck critical_seconds placement
    peak_memory_bytes device_arena_bytes step_read_bytes step_write_bytes run_write_bytes
""".split()  # noqa: SIM905


def test_a_run_with_canaries_goes_on_and_writes_the_same_keys():
    options = read("tuned.json")["options"]
    start = "tuned/checkpoints/step-000037"
    tiercel.train("models/text", "notes.jsonl", out=OUT, resume_from=start, **options)
    assert_same_figures(OUT, figures_of(Path("tuned")))
    assert_keeps(read(canary_lists.find(OUT)), read("tuned/canaries.json"))
    assert_keeps(
        read(OUT / "tiercel-run.json"), read("tuned/tiercel-run.json"), ["checksum", "device"]
    )
    of_this_machine = ["device", "memory_budget_bytes", "rates"]
    assert_keeps(read(OUT / "plan.json"), read("tuned/plan.json"), PLANNED + of_this_machine)


def test_an_audit_reads_the_plan_and_the_canaries_and_gives_the_same_figures():
    tiercel.audit("tuned", "notes.jsonl", out=OUT, **read("tuned.json")["auditing"])
    assert_keeps(read(OUT / "audit.json"), read("audit.json"), ["seconds"])


def test_a_cluster_file_describes_the_same_machine():
    released = read("cluster-plan.json")
    plan = tiercel.plan("models/large", cluster="cluster.yaml", **released["options"])
    for changes in ("runners_up", "advice"):  # Their number may vary.
        del released["plan"][changes][1:]
    assert_keeps(plan, released["plan"], [*PLANNED, "runners_up", "advice"])
    # The planner may come to choose otherwise, but its figures keep their meaning.
    for each in (plan, released["plan"]):
        assert each["run_seconds"] == pytest.approx(each["steps"] * each["step_seconds"])
        assert sum(each["critical_seconds"].values()) == pytest.approx(each["step_seconds"], 0.01)
        assert each["bottleneck"] == max(each["critical_seconds"], key=each["critical_seconds"].get)
        flops = each["flops_per_second"] * each["step_seconds"]
        assert 5 < flops / (each["parameters"] * each["batch_size"] * each["seq_len"]) < 8.1
        assert 0.9 < each["peak_memory_bytes"] / each["memory_budget_bytes"] <= 1
        assert 1 <= each["run_write_bytes"] / (each["steps"] * each["step_write_bytes"]) < 1.1
