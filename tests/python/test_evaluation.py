"""`tiercel eval` and the held-out loss of training agree with `transformers` and each other."""

import itertools
import json
import math
import signal

import pytest
import torch

import tiercel
from reference import (
    FAMILIES,
    OPTIONS,
    VARIANTS,
    Case,
    load_model,
    make_model,
    make_records,
    mean_loss,
    read_metrics,
    write_records,
)
from tiercel.cli import main
from tiercel.reporting.reporter import Reporter

# Packed several to a row, and with a last pass that is not full.
LENGTHS = [37, 2, 20, 15, 9, 23, 37, 30, 5, 36, 11]


def reference_loss(folder, documents):
    with torch.no_grad():
        return mean_loss(load_model(folder), documents).item()


@pytest.fixture
def documents(tmp_path):
    records = [ids[::-1] for ids in make_records(LENGTHS)]
    return records, write_records(tmp_path / "held-out.jsonl", records)


@pytest.mark.parametrize("variant", [*FAMILIES, "gpt2-untied", "qwen3-layer-types"])
def test_the_loss_is_that_of_transformers(tmp_path, documents, variant, monkeypatch):
    records, data = documents
    model = make_model(tmp_path / "model", VARIANTS[variant])
    expected = reference_loss(model, records)
    exact = tiercel.eval(model, data, seq_len=37, batch_size=3, precision="fp32")
    assert exact.loss == pytest.approx(expected, rel=1e-6)
    assert (exact.tokens, exact.target_tokens) == (sum(LENGTHS), sum(LENGTHS) - len(LENGTHS))

    usual = tiercel.eval(model, data, seq_len=37)
    assert usual.loss == pytest.approx(expected, rel=2e-3)
    monkeypatch.setenv("TIERCEL_ARENA", "smallest")
    assert tiercel.eval(model, data, seq_len=37).loss == usual.loss


@pytest.mark.parametrize("ranks", [[], ["--ranks", "2", "--grid", "2,1,1,1"]], ids=len)
def test_json_is_all_that_is_printed(tmp_path, documents, capfd, ranks):
    records, data = documents
    model = make_model(tmp_path / "model", FAMILIES["llama"])
    options = ["--json", "--seq-len", "40", "--precision", "fp32", *ranks]
    capfd.readouterr()
    assert main(["eval", str(model), str(data), *options]) == 0
    result = json.loads(capfd.readouterr().out)
    assert result["loss"] == pytest.approx(reference_loss(model, records), rel=1e-6)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    assert result["tokens"] == sum(LENGTHS)


@pytest.mark.parametrize("grid", [{}, {"ranks": 2, "grid": "1,1,2,1"}], ids=len)
def test_training_reports_the_loss_of_each_model_and_is_not_changed(tmp_path, documents, grid):
    records, data = documents
    case = Case.make(tmp_path, "qwen2")
    plain, out = tmp_path / "plain", tmp_path / "out"
    tiercel.train(case.model, case.data, out=plain, **OPTIONS | grid)
    result = tiercel.train(
        case.model, case.data, out=out, eval_data=data, eval_every=3, **OPTIONS | grid
    )
    assert (out / "model.safetensors").read_bytes() == (plain / "model.safetensors").read_bytes()

    metrics = read_metrics(out)
    assert [line["step"] for line in metrics if "eval_loss" in line] == [3, 6, 8]
    assert result.eval_loss == metrics[-1]["eval_loss"]
    assert [metrics[0]["initial_eval_loss"], result.eval_loss] == pytest.approx(
        [reference_loss(case.model, records), reference_loss(out, records)], rel=1e-6
    )


def test_a_stop_does_not_wait_for_an_evaluation(tmp_path, documents, monkeypatch):
    case = Case.make(tmp_path, "llama")
    options = OPTIONS | {"eval_data": documents[1], "eval_every": 1, "steps": 4, "resume": True}

    def losses(out):
        return [line.get("eval_loss") for line in read_metrics(tmp_path / out)]

    tiercel.train(case.model, case.data, out=tmp_path / "whole", **options)
    asked = itertools.count(1)  # Before each of an evaluation's two passes, and between steps.
    with monkeypatch.context() as patch, pytest.raises(tiercel.Paused):
        # The signal comes while the second step runs.
        patch.setattr(Reporter, "stop_request", lambda self: signal.SIGTERM * (next(asked) > 5))
        tiercel.train(case.model, case.data, out=tmp_path / "parts", **options)
    assert losses("parts")[-1] is None
    tiercel.train(case.model, case.data, out=tmp_path / "parts", **options)
    assert losses("parts") == [None if i == 1 else loss for i, loss in enumerate(losses("whole"))]


def test_a_held_out_share_is_not_trained_on_and_can_be_evaluated_again(tmp_path):
    case = Case.make(tmp_path, "llama")
    chosen = {"holdout": 0.25, "seed": 5, "seq_len": 37, "precision": "fp32"}
    out = tmp_path / "out"
    trained = tiercel.train(case.model, case.data, out=out, lr=3e-3, epochs=1, **chosen)
    again = tiercel.eval(out, case.data, **chosen)
    assert again.loss == pytest.approx(trained.eval_loss, rel=1e-6)
    assert (again.tokens, sum(line["tokens"] for line in read_metrics(out))) == (8 * 37, 24 * 37)


def test_an_adapter_has_the_loss_that_its_training_ended_with(tmp_path, documents):
    _, data = documents
    case = Case.make(tmp_path, "llama")
    out = tmp_path / "out"
    options = OPTIONS | {"precision": "bf16", "lora": 4, "eval_data": data}
    trained = tiercel.train(case.model, case.data, out=out, **options)
    assert trained.eval_loss < read_metrics(out)[0]["initial_eval_loss"] - 0.01
    assert tiercel.eval(out, data, seq_len=37).loss == pytest.approx(trained.eval_loss, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"holdout": 1}, "--holdout cannot be 1"),
        ({"holdout": 0.1, "eval_every": 0}, "--eval-every cannot be 0"),
        ({"eval_every": 5}, "Add --eval-data or --holdout"),
        ({"holdout": 0.1, "eval_data": "data.jsonl"}, "Give one"),
        ({"eval_data": "absent.jsonl"}, "absent.jsonl"),
        ({"eval_data": "single.jsonl"}, "held-out data: .*no token to predict"),
    ],
    ids=str,
)
def test_held_out_mistakes_are_refused_before_anything_is_written(
    tmp_path, monkeypatch, options, cause
):
    monkeypatch.chdir(tmp_path)
    case = Case.make(tmp_path, "llama")
    write_records(tmp_path / "single.jsonl", [[5]])
    with pytest.raises(tiercel.UserError, match=cause):
        tiercel.train(case.model, case.data, out="out", **OPTIONS | options)
    assert not (tmp_path / "out").exists()
