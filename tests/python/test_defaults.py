"""What a run does with the options that it is not given."""

import json
import re

import pytest
import torch
import transformers

import tiercel
from tiercel.files import hub
from tiny import write_model, write_records

RUN = {"from_scratch": True, "threads": 1, "device": "cpu"}
SIZE = ("seq_len", "batch_size", "epochs", "lr")


@pytest.fixture
def model(tmp_path):
    config = write_model(tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 512}))
    return config.parent


def chat(index, prompt=36, answer=14):
    ids = [2 + (index + place * place) % 600 for place in range(prompt + answer)]
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


@pytest.fixture
def data(tmp_path):
    return write_records(tmp_path / "chats.jsonl", map(chat, range(24)))


def plan_of(result):
    return json.loads((result.out / "plan.json").read_text())


def metrics_of(result, field):
    lines = (result.out / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)[field] for line in lines]


def test_the_printed_choices_repeat_the_run(model, data, tmp_path, capsys):
    chosen = tiercel.train(model, data, out=tmp_path / "chosen", **RUN)
    printed = capsys.readouterr().err
    assert "Chosen   for 24 records with 336 target tokens: --seq-len 128" in printed
    assert chosen.steps == 96
    lines = " ".join(plan_of(chosen)["default_reasons"])
    given = {name.replace("-", "_"): value for name, value in re.findall(r"--(\S+) (\S+)", lines)}
    assert list(given) == plan_of(chosen)["defaults"] == [*SIZE, "warmup"]
    assert {name: float(value) for name, value in given.items()} == {
        name: plan_of(chosen)[name] for name in given
    }

    repeated = tiercel.train(model, data, out=tmp_path / "given", **RUN | given)
    assert "Chosen" not in capsys.readouterr().err
    assert metrics_of(repeated, "lr") == metrics_of(chosen, "lr")
    assert metrics_of(repeated, "loss") == pytest.approx(metrics_of(chosen, "loss"), rel=1e-3)


def test_plan_data_eval_and_canaries_agree_with_the_run(model, data, tmp_path):
    options = RUN | {"holdout": 0.25, "precision": "fp32"}
    run = tiercel.train(model, data, out=tmp_path / "plain", **options)
    size = {name: plan_of(run)[name] for name in SIZE}
    assert tiercel.data(model, data)["seq_len"] == size["seq_len"]
    held_out = tiercel.eval(run.out, data, holdout=0.25, precision="fp32")
    assert held_out.loss == pytest.approx(run.eval_loss, rel=1e-5)

    elsewhere = tiercel.plan(model, data, from_scratch=True, holdout=0.25, cluster="perlmutter")
    assert elsewhere["default_reasons"] == plan_of(run)["default_reasons"]
    planted = tiercel.train(
        model, data, out=tmp_path / "planted", canaries=2, canary_repeats=[8], **options
    )
    assert {name: plan_of(planted)[name] for name in SIZE} == size


@pytest.mark.parametrize("grid", [None, "1,1,2,1", "1,1,1,2"])
def test_more_ranks_than_rows_make_the_same_run(model, data, tmp_path, grid):
    options = RUN | {"steps": 3, "precision": "fp32", "holdout": 0.25}
    alone = tiercel.train(model, data, out=tmp_path / "alone", **options)
    shared = tiercel.train(model, data, out=tmp_path / "shared", ranks=2, grid=grid, **options)
    assert plan_of(shared)["batch_size"] == 1
    assert metrics_of(shared, "loss") == pytest.approx(metrics_of(alone, "loss"), rel=1e-5)
    assert shared.eval_loss == pytest.approx(alone.eval_loss, rel=1e-5)


def test_an_audit_does_not_cut_the_control_to_the_runs_short_rows(model, data, tmp_path):
    run = tiercel.train(model, data, out=tmp_path / "out", steps=1, **RUN)
    control = write_records(tmp_path / "control.jsonl", [chat(50, 200, 20)])
    found = tiercel.audit(
        run.out, data, control=control, suffix=8, sample=0, threads=1, out=tmp_path / "audit"
    )
    assert plan_of(run)["seq_len"] == 128
    assert (found["control"]["tokens"], found["control"]["truncated"]) == (220, 0)


@pytest.mark.parametrize(("warmup", "steps"), [(0.03, 40), ("0.25", 30), (0, 40)])
def test_a_share_of_warm_up_is_that_of_transformers(model, data, tmp_path, warmup, steps):
    run = tiercel.train(model, data, out=tmp_path / "out", warmup=warmup, steps=steps, **RUN)
    arguments = transformers.TrainingArguments(tmp_path, warmup_steps=float(warmup), use_cpu=True)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=plan_of(run)["lr"])
    schedule = transformers.get_cosine_schedule_with_warmup(
        optimizer, arguments.get_warmup_steps(steps), steps
    )
    expected = [plan_of(run)["lr"] * schedule.lr_lambdas[0](step) for step in range(steps)]
    assert metrics_of(run, "lr") == pytest.approx(expected)


@pytest.mark.parametrize("warmup", [1.5, "1.0", -0.1, "nan", True, "3%"])
def test_a_warm_up_that_is_neither_steps_nor_a_share_is_refused(model, data, tmp_path, warmup):
    with pytest.raises(tiercel.UserError, match="--warmup takes a whole number of steps, or a"):
        tiercel.train(model, data, out=tmp_path / "out", warmup=warmup, **RUN)


@pytest.mark.parametrize("place", ["data", "eval_data", "eval"])
def test_one_lost_target_is_refused_before_the_weights_come(
    model, data, tmp_path, monkeypatch, place
):
    monkeypatch.setattr(hub.ModelSource, "fetch_weights", lambda _: pytest.fail("it downloads"))
    long = write_records(tmp_path / "long.jsonl", [*map(chat, range(40)), chat(40, 500, 13)])
    cause = r"long\.jsonl, line 41\): it has 513 tokens, .* last 1 of its 13 .*--allow-truncation"
    options = {"data": long} if place == "data" else {"data": data, "eval_data": long}
    with pytest.raises(tiercel.UserError, match=cause):
        if place == "eval":
            tiercel.eval(model, long)
        else:
            tiercel.train(model, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
