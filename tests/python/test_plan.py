"""`tiercel plan`, and the plan that `train` saves."""

import json
import math
import os
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

import tiercel
import tiny
from tiercel.cli import main
from tiercel.planning.cluster_file import SHIPPED, read_cluster

MIB = 2**20
SMALL_CLUSTER = """\
name: Shed
nodes: 8
memory: 4 GiB
memory_bandwidth: 50 GB/s
cpu_flops: 1 Tflop/s
gpu:
  memory: 2 GiB
  flops: 50 Tflop/s
  memory_bandwidth: 500 GB/s
  host_bandwidth: 12 GB/s
network_bandwidth: 100 Gbit/s
storage:
  - {name: ssd, size: 2 GiB, read: 2 GB/s, write: 1 GB/s}
"""


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_config(layers, hidden, folder="model"):
    Path(folder).mkdir()
    config = {
        "model_type": "llama",
        "vocab_size": 4 * hidden,
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // 64,
    }
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def write_cluster(text=SMALL_CLUSTER):
    Path("shed.yaml").write_text(text)
    return "shed.yaml"


def test_train_saves_the_plan_that_plan_shows_and_repeats_its_choices(capsys):
    model = write_config(4, 256)
    rows = ({"input_ids": [(row * i) % 1000 for i in range(128)]} for row in range(1, 7))
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"from_scratch": True, "seq_len": 128, "batch_size": 2, "epochs": 1}
    options |= {"threads": 1, "ranks": 2}
    shown = tiercel.plan(model, "data.jsonl", **options)
    assert sorted(os.listdir()) == ["data.jsonl", "model"]
    assert shown["steps"] == 3
    assert len([one for one in shown["runners_up"] if "--grid" in one["change"]]) == 3

    tiercel.train(model, "data.jsonl", out="out", **options)
    saved = json.loads(Path("out/plan.json").read_text())
    assert saved["version"] == 1
    for key in ("grid", "micro_batch", "chunk_bytes", "recipe", "placement", "steps"):
        assert saved[key] == shown[key]
    first_step = json.loads(Path("out/metrics.jsonl").read_text().splitlines()[0])
    assert first_step["predicted_seconds"] == saved["step_seconds"]
    assert [first_step["bytes_sent"][axis] > 0 for axis in "XYZD"] == [n > 1 for n in saved["grid"]]


def test_the_planned_traffic_is_the_real_traffic(monkeypatch):
    monkeypatch.setenv("TIERCEL_ARENA", "smallest")
    model = tiny.write_model(Path("model"))
    Path("data.jsonl").write_text(json.dumps({"input_ids": list(range(64))}))
    tiercel.train(model, "data.jsonl", out="out", from_scratch=True, steps=2, chunk_size="1KiB")
    plan = json.loads(Path("out/plan.json").read_text())
    step = json.loads(Path("out/metrics.jsonl").read_text().splitlines()[-1])
    assert plan["chunk_bytes"] == 1024
    assert plan["step_read_bytes"] == step["bytes_read"] > 0
    assert plan["step_write_bytes"] == step["bytes_written"] > 0


def test_json_has_the_promised_fields_and_keeps_the_pins(capsys):
    arguments = ["--cluster", "perlmutter", "--grid", "2,1,2,2", "--micro-batch", "1"]
    assert main(["plan", write_config(4, 1024), *arguments, "--recompute", "all", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["grid"], plan["micro_batch"]) == ([2, 1, 2, 2], 1)
    assert plan["recipe"]["recomputed_layers"] == 4
    assert 0 < plan["peak_memory_bytes"] <= plan["memory_budget_bytes"]
    assert plan["placement"]["optimizer"]["device_bytes"] == pytest.approx(
        10 * plan["parameters"], rel=0.01
    )
    # Three products for each matrix and token, and a fourth for most when recomputing.
    matrices = plan["parameters"] - 4 * 1024 * 1024
    flops_per_use = plan["flops_per_second"] * plan["step_seconds"] / (8 * 1024 * matrices)
    assert 7 < flops_per_use < 9


@pytest.mark.parametrize("name", [file.stem for file in SHIPPED.glob("*.yaml")])
def test_shipped_clusters_are_labelled_as_predictions(name, capsys):
    assert main(["plan", write_config(2, 512), "--cluster", name]) == 0
    assert capsys.readouterr().out.startswith("A prediction for")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--seq-len", "1024"], "cuDNN, which takes each row whole"),
        (["--seq-len", "16384"], "cuDNN, in tiles of 2048 tokens"),
        (["--seq-len", "1000"], "slower kernel: cuDNN needs a --seq-len that is a multiple of 128"),
        (["--precision", "fp32"], "slower kernel: cuDNN needs --precision bf16"),
        (["--ranks", "2", "--grid", "2,1,1,1"], "slower kernel: cuDNN needs a --grid"),
    ],
)
def test_the_plan_says_which_attention_runs_on_a_gpu(options, words, capsys):
    config = Path(write_config(1, 256), "config.json")
    changes = {"num_key_value_heads": 1, "max_position_embeddings": 16384}
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    assert main(["plan", str(config.parent), "--cluster", "perlmutter", *options]) == 0
    assert words in re.search("^Attention +(.*)", capsys.readouterr().out, re.MULTILINE)[1]


def test_a_plan_for_the_cpu_has_no_attention_key():
    assert "attention" not in tiercel.plan(write_config(1, 64), cluster="gaming-pc", device="cpu")


def test_advice_holds_when_it_is_followed():
    options = {"cluster": write_cluster(SMALL_CLUSTER.replace("size: 2 GiB", "size: 1 TB"))}
    options |= {"batch_size": 1, "seq_len": 512, "steps": 5000}
    model = write_config(4, 2048)
    plan = tiercel.plan(model, **options)
    assert plan["bottleneck"] == "storage"
    advice = {one["change"]: one for one in plan["advice"]}
    assert advice["a second disk"]["speedup"] == pytest.approx(2, rel=0.2)
    assert any(change.endswith("more RAM") for change in advice)
    assert advice["--batch-size 4"]["speedup"] > 2

    smaller = tiercel.plan(model, **options, moments="bf16")
    promised = advice["--moments bf16"]
    assert promised["caveat"]
    saved_hours = (plan["run_seconds"] - smaller["run_seconds"]) / 3600
    assert promised["hours_saved"] == pytest.approx(saved_hours, rel=0.2)
    saved_bytes = plan["run_write_bytes"] - smaller["run_write_bytes"]
    assert promised["write_bytes_saved"] == pytest.approx(saved_bytes, rel=0.2)


def test_adapters_leave_little_optimizer_state():
    plan = tiercel.plan(write_config(2, 1024), cluster="gaming-pc", lora=8)
    assert 0 < plan["adapter_parameters"] < plan["parameters"] / 50
    assert sum(plan["placement"]["optimizer"].values()) < plan["parameters"]


def test_each_remedy_for_a_job_that_cannot_fit_works():
    model = write_config(2, 4096)
    options = {"cluster": write_cluster(), "seq_len": 128, "chunk_size": "32MiB", "batch_size": 8}
    with pytest.raises(tiercel.UserError, match="does not fit") as refusal:
        tiercel.plan(model, **options)
    disk, memory, ranks = re.search(
        r"(\d+)GiB of storage.*--memory (\d+)GiB.*--ranks (\d+)", str(refusal.value)
    ).groups()
    tiercel.plan(model, **options, memory=f"{memory}GiB")
    assert math.prod(tiercel.plan(model, **options, ranks=ranks)["grid"]) == int(ranks)
    write_cluster(SMALL_CLUSTER.replace("size: 2 GiB", f"size: {disk} GiB"))
    tiercel.plan(model, **options)
    write_cluster(SMALL_CLUSTER.replace("size: 2 GiB", f"size: {int(disk) - 1} GiB"))
    with pytest.raises(tiercel.UserError, match="does not fit"):
        tiercel.plan(model, **options)


@pytest.mark.parametrize("option", ["memory", "device_memory"])
def test_the_smallest_budget_on_a_cluster_is_exact(option):
    options = {"cluster": "gaming-pc", "chunk_size": "4MiB", "seq_len": 64, "batch_size": 1}
    model = write_config(1, 512)
    with pytest.raises(tiercel.UserError) as refusal:
        tiercel.plan(model, **options, **{option: MIB})
    smallest = int(re.search(rf"--{option.replace('_', '-')} (\d+)MiB", str(refusal.value))[1])
    tiercel.plan(model, **options, **{option: smallest * MIB})
    with pytest.raises(tiercel.UserError, match="too little memory"):
        tiercel.plan(model, **options, **{option: (smallest - 1) * MIB})


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("memory: 4 GiB", "memory: 4", "line 3: memory takes a plausible number with its unit"),
        ("memory: 4 GiB", "memroy: 4 GiB", "line 3: there is no key memroy. Did you mean memory?"),
        ("memory: 4 GiB\n", "", "memory is missing"),
        ("nodes: 8", "nodes: 8\nnodes: 9", "line 3: nodes is given twice"),
        ("nodes: 8", "nodes: -1", "line 2: nodes takes a whole number"),
        ("nodes: 8", "version: 2", "line 2: version takes 1"),
        ("  flops: 50 Tflop/s\n", "", "gpu.flops is missing"),
        ("50 Tflop/s", "1e999 Tflop/s", "line 8: gpu.flops takes a plausible"),
        ("100 Gbit/s", "100 Gb/s", "line 11: network_bandwidth takes GB/s for bytes or Gbit/s"),
        ("network_bandwidth: 100 Gbit/s\n", "", "network_bandwidth is missing"),
        ("read: 2 GB/s", "read: [2]", "line 13: storage.read takes"),
        ("  - {name", "  - 7\n  - {name", "line 13: storage takes the keys"),
        ("gpu:\n", "gpu: [\n", "Write YAML such as"),
    ],
)
def test_a_bad_cluster_file_gets_its_key_and_the_reason(old, new, complaint, capsys):
    file = write_cluster(SMALL_CLUSTER.replace(old, new, 1))
    assert main(["plan", write_config(1, 64), "--cluster", file]) == 2
    assert complaint in capsys.readouterr().err


def test_a_cluster_file_reads_the_same_however_it_is_saved():
    expected = read_cluster(Path(write_cluster()))
    assert expected["network_bandwidth"] == 12.5e9
    retyped = SMALL_CLUSTER.replace("\n", "\r\n").replace("cpu_flops: 1 T", "CPU-flops: 1000G")
    Path("shed.yaml").write_text(retyped, encoding="utf-16", newline="")
    assert read_cluster(Path("shed.yaml")) == expected


def test_an_unknown_cluster_lists_the_shipped_ones():
    with pytest.raises(tiercel.UserError, match="alps, frontier, gaming-pc, h100-server, perl"):
        tiercel.plan(write_config(1, 64), cluster="summit")


def test_the_page_stands_alone_and_keeps_names_as_text():
    name = "<script>alert(1)</script>"
    cluster = write_cluster(SMALL_CLUSTER.replace("Shed", name).replace("ssd", f'"{name}"'))
    model = write_config(4, 1536, "<img src=x>")
    tiercel.plan(model, cluster=cluster, html="plan.html", seq_len=128, memory="3GiB")
    tags, attributes, words = [], set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.append(tag), attributes.update(dict(pairs)))
    parser.handle_data = words.append
    parser.feed(Path("plan.html").read_text())
    assert tags.count("svg") == 3
    assert not {"script", "img", "link"} & set(tags)
    assert not {"src", "href"} & attributes
    assert "".join(words).count(name) == 2


def test_a_grid_with_more_ranks_than_rows_is_planned():
    options = {"cluster": "perlmutter", "ranks": 4, "batch_size": 1, "seq_len": 128}
    model = write_config(1, 64)
    assert tiercel.plan(model, grid="1,1,4,1", **options)["grid"] == [1, 1, 4, 1]
    assert tiercel.plan(model, **options | {"ranks": 67})["grid"] == [1, 1, 67, 1]


def write_mixture(layers=4, folder="model"):
    changes = {"model_type": "mixtral", "intermediate_size": 1024, "num_local_experts": 32}
    config = Path(write_config(layers, 1024, folder), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


def test_a_mixture_computes_with_its_active_parameters(capsys):
    model = write_mixture()
    plan = tiercel.plan(model, cluster="h100-server")
    assert plan["parameters"] - plan["active_parameters"] == 4 * (32 - 2) * 3 * 1024 * 1024
    matrices = plan["active_parameters"] - 4 * 1024 * 1024
    assert 6 < plan["flops_per_second"] * plan["step_seconds"] / (8 * 1024 * matrices) < 7.5
    assert plan["lr"] == 5e-5  # Its 430M parameters in all would get less.
    assert "larger_batch" not in plan
    assert "experts" not in plan
    assert main(["plan", model, "--cluster", "h100-server"]) == 0
    assert f"({plan['active_parameters']:,} active for a token)" in capsys.readouterr().out


def test_the_batch_that_should_hide_the_traffic_does():
    options = {"cluster": "gaming-pc", "device": "cpu", "memory": "1GiB", "seq_len": 256}
    model = write_mixture()
    plan = tiercel.plan(model, batch_size=1, **options)
    larger = plan["larger_batch"]
    assert (plan["bottleneck"], larger["hides_traffic"]) == ("storage", True)
    followed = tiercel.plan(model, batch_size=larger["batch_size"], **options)
    assert followed["bottleneck"] == "cpu"
    speedup = larger["batch_size"] * plan["step_seconds"] / followed["step_seconds"]
    assert larger["speedup"] == pytest.approx(speedup, rel=0.2)


def test_experts_stay_in_place_only_for_few_tokens(capsys):
    model = write_mixture(layers=2)
    options = {"cluster": "perlmutter", "ranks": 8, "batch_size": 8, "grid": "1,1,8,1"}
    few = tiercel.plan(model, seq_len=512, **options)
    gathered = tiercel.plan(model, seq_len=512, experts="gathered", **options)
    assert (few["experts"], gathered["experts"]) == ("in-place", "gathered")
    assert few["step_seconds"] < gathered["step_seconds"]
    flops = [plan["flops_per_second"] * plan["step_seconds"] for plan in (few, gathered)]
    assert flops[0] == pytest.approx(flops[1], rel=0.01)
    assert tiercel.plan(model, seq_len=32768, **options)["experts"] == "gathered"
    assert main(["plan", model, "--cluster", "perlmutter", "--ranks", "8", "--seq-len", "512"]) == 0
    assert re.search("Experts +in place on .*--experts gathered", capsys.readouterr().out, re.S)


def test_experts_that_cannot_stay_in_place_are_refused():
    options = {"cluster": "perlmutter", "experts": "in-place", "seq_len": 64, "batch_size": 12}
    with pytest.raises(tiercel.UserError, match=r"--experts .* has none\. Leave it out"):
        tiercel.plan(write_config(1, 64, "dense"), **options)
    model = write_mixture(layers=1)
    for ranks in ({"grid": "1,1,12,1"}, {"ranks": 3}):
        with pytest.raises(tiercel.UserError, match=r"does not divide this model's 32\. Choose"):
            tiercel.plan(model, **options | ranks)
    assert tiercel.plan(model, ranks=12, **options)["grid"][2] in (2, 4)
