"""Stopping and resuming, as a user meets them. tests/cpp/checkpoint has the rest."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import jobs
import tiercel
from measured import train_arguments
from tiercel.options import Options
from tiercel.preparing.deadline import find_deadline
from tiercel.reporting.reporter import Reporter
from tiny import write_model

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests/fixtures/checkpoint-v1"
OUT = Path("out")
RUN = {"from_scratch": True, "seq_len": 16, "batch_size": 4, "lr": 0.01, "schedule": "constant"}


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(Path("model"))
    rows = [{"input_ids": [(row + i * i) % 97 for i in range(16)]} for row in range(23)]
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def train(**options):
    return tiercel.train("model", "data.jsonl", **RUN | {"out": OUT} | options)


def command(**options):
    return jobs.TIERCEL + train_arguments("model", "data.jsonl", **RUN | {"out": OUT} | options)


def logged(field, out=OUT):
    return [json.loads(line)[field] for line in (out / "metrics.jsonl").read_text().splitlines()]


def saved_steps():
    return sorted(int(path.name[5:]) for path in OUT.glob("checkpoints/step-*"))


@contextmanager
def training(start=(), **options):
    """An endless run that has taken a few steps."""
    metrics = OUT / "metrics.jsonl"
    with jobs.started([*start, *command(steps=10**7, **options)]) as process:
        jobs.wait_until(
            lambda: process.poll() or (metrics.exists() and metrics.read_text().count("\n") > 2)
        )
        yield process


def assert_continues_exactly(ranks=1):
    steps = saved_steps()[-1] + 2
    train(steps=steps, ranks=ranks, resume=True, allow_changes=True)
    plain = train(steps=steps, ranks=ranks, out="plain").out
    assert logged("step") == list(range(1, steps + 1))
    assert logged("loss") == logged("loss", plain)
    assert (OUT / "model.safetensors").read_bytes() == (plain / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("number", "ranks"), [(signal.SIGINT, 1), (signal.SIGUSR1, 1), (signal.SIGTERM, 2)]
)
def test_a_signal_saves_and_says_how_to_continue(number, ranks):
    with training(ranks=ranks) as process:
        os.killpg(process.pid, number)
        stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, stdout) == (128 + number, "")
    assert saved_steps() == logged("step")[-1:]
    assert stderr.endswith("To continue, run the same command with --resume.\n")
    assert not list(OUT.glob(".*"))
    assert_continues_exactly(ranks)


def test_a_signal_to_one_rank_of_a_launcher_stops_all():
    with training(jobs.launcher(2)) as process:
        os.kill(jobs.ranks_of(process.pid)[1], signal.SIGUSR1)
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal.SIGUSR1
    assert stderr.count("with --resume") == 1 and "error" not in stderr
    assert saved_steps() == logged("step")[-1:]


def test_a_rank_is_killed_while_all_are_saving():
    with training(ranks=2, save_every=1) as process:
        os.kill(jobs.ranks_of(process.pid)[1], signal.SIGKILL)
        process.communicate(timeout=60)
    assert process.returncode == 1
    assert_continues_exactly(ranks=2)


def test_a_second_ctrl_c_does_not_wait(monkeypatch):
    def press_twice(_reporter, _metrics):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Reporter, "stepped", press_twice)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(steps=5)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert saved_steps() == []


def test_the_time_limit_pauses_and_a_finished_run_is_left_alone(capsys):
    with pytest.raises(tiercel.Paused) as pause:
        train(steps=3, time_limit="1s")
    assert pause.value.code == 75
    assert "ahead of the time limit" in capsys.readouterr().err
    first = train(steps=3, resume=True)
    files = {path: path.stat().st_mtime_ns for path in OUT.rglob("*") if path.is_file()}
    again = train(steps=3, resume=True)
    assert (again.had_finished, again.steps, again.loss) == (True, 3, first.loss)
    assert files == {path: path.stat().st_mtime_ns for path in OUT.rglob("*") if path.is_file()}


def stand_in(name, script):
    path = Path("bin", name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/bash\n{script}\n")
    path.chmod(0o755)
    return f"{path.parent.absolute()}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.parametrize(
    ("answer", "end", "seconds"),
    [
        ("7 1-02:00:03", None, 93603),
        ("7 4:05", -60, 245),
        ("7 2:00:00", 60, 7200),
        ("7 UNLIMITED", 60, None),
        ("", 600, 600),
        ("", -60, None),
    ],
)
def test_slurm_is_believed_before_its_variable(monkeypatch, answer, end, seconds):
    monkeypatch.setenv("PATH", stand_in("squeue", f"echo 6 0:01; echo {answer}"))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", "" if end is None else str(round(time.time()) + end))
    deadline = find_deadline(Options.read({"out": OUT}))
    assert (deadline and deadline - time.time()) == pytest.approx(seconds, abs=30)
    assert find_deadline(Options.read({"out": OUT, "time_limit": 0})) is None


def test_the_requeue_example_runs_until_the_model_is_there():
    stand_in("srun", 'while [[ $1 == --* ]]; do shift; done; exec "$@"')
    stand_in("tiercel", f'exec {" ".join(jobs.TIERCEL)} "$@"')
    stand_in("squeue", "echo 7 0:00")
    path = stand_in("scontrol", 'echo "$@" >>requeued')
    job = ["bash", ROOT / "examples/requeue.sbatch", *command(steps=2)[len(jobs.TIERCEL) + 1 :]]
    for has_model in (False, True):
        result = jobs.run(job, PATH=path, SLURM_JOB_ID="7")
        assert result.returncode == 0, result.stderr
        assert (OUT / "config.json").exists() == has_model
    assert Path("requeued").read_text() == "requeue 7\n"


@pytest.mark.parametrize(
    ("given", "read"),
    [("50", 50), ("1h30m", 5400.0), ("0:02:00", 120.0), (timedelta(minutes=1), 60.0), ("0s", 0)],
)
def test_save_every_is_steps_or_a_time(given, read):
    value = Options.read({"out": OUT, "save_every": given}).save_every
    assert (value, type(value)) == (read, type(read))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"save_every": "1.5"}, "a number of steps, or a time"),
        ({"time_limit": "soon"}, "such as 90s"),
        ({"time_limit": "1h", "save_every": 0}, "Leave one of them out"),
        ({"keep_checkpoints": 0}, "1 or more"),
        ({"allow_changes": True}, "Add --resume"),
        ({"resume_from": "model"}, "there is no checkpoint model"),
    ],
)
def test_mistakes_are_refused(options, words):
    with pytest.raises(tiercel.UserError, match=words):
        train(**options)
    assert not OUT.exists()


def read_as_documented(folder, shapes):
    """The master weights of some tensors, by docs/checkpoints.md and without the engine."""
    tensors = {name: np.full(shape, np.nan, np.float32) for name, shape in shapes.items()}
    for name, sizes in json.loads((folder / "manifest.json").read_text())["states"].items():
        content = (folder / name).read_bytes()
        index = content[sizes["data_bytes"] + sizes["choices_bytes"] :][: sizes["index_bytes"]]
        for shard in map(json.loads, index.splitlines()):
            count, weights = shard["values"], shard["weights"]
            if weights["dtype"] == "bf16":
                high = np.frombuffer(content, "<i2", count, weights["at"]).astype("<i4")
                low = np.frombuffer(content, "<i2", count, shard["remainder"]["at"])
                values = ((high << 16) + low).view("<f4")
            else:
                values = np.frombuffer(content, "<f4", count, weights["at"])
            bounds = np.reshape(shard["blocks"], (-1, 4))
            for tensor, (top, bottom, left, right) in zip(shard["tensors"], bounds, strict=True):
                block, values = np.split(values, [(bottom - top) * (right - left)])
                if tensor in tensors:
                    tensors[tensor][top:bottom, left:right] = block.reshape(bottom - top, -1)
    return tensors


def test_the_first_format_still_exports():
    result = subprocess.run(
        [*jobs.TIERCEL, "export", FIXTURE / "step-000003", "--out", OUT],
        capture_output=True,
        text=True,
    )
    assert result.stdout == "Saved out from the checkpoint of step 3.\n", result.stderr
    exported = load_file(OUT / "model.safetensors")
    names = {
        "0.token_embedding.weight": "model.embed_tokens.weight",
        "0.gate.weight": "model.layers.0.mlp.gate_proj.weight",
        "0.up.weight": "model.layers.0.mlp.up_proj.weight",
        "0.final_norm.weight": "model.norm.weight",
    }
    expected = {own: exported[name].reshape(len(exported[name]), -1) for own, name in names.items()}
    shapes = {own: tensor.shape for own, tensor in expected.items()}
    for own, tensor in read_as_documented(FIXTURE / "step-000003", shapes).items():
        np.testing.assert_array_equal(tensor, expected[own])


def test_the_first_format_still_resumes():
    start = FIXTURE / "step-000003"
    tiercel.train(start / "model", FIXTURE / "data.jsonl", out=OUT, resume_from=start)
    assert logged("loss") == pytest.approx(json.loads((FIXTURE / "losses.json").read_text()), 2e-3)


def test_a_checkpoint_that_names_no_group_resumes_as_one_group():
    run = FIXTURE / "twelve-rows"
    start = run / "step-000002"
    tiercel.train(
        start / "model", FIXTURE / "data.jsonl", config=run / "run.yaml", out=OUT, resume_from=start
    )
    plan = json.loads((OUT / "plan.json").read_text())
    assert (plan["groups"], plan["group"], plan["micro_batch"]) == (1, 12, 1)
    assert logged("loss") == pytest.approx(json.loads((run / "losses.json").read_text()), 2e-3)


def test_the_row_length_defaults_to_the_checkpoints():
    train(steps=4, save_every=2, keep_checkpoints=2)
    train(steps=4, seq_len=None, out="again", resume_from=OUT / "checkpoints/step-000002")
    assert logged("loss", Path("again")) == logged("loss")
