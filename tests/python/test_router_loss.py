"""`--router-loss` as an option, and the routers' figures. test_families.py has the arithmetic."""

import json
from pathlib import Path

import pytest

import tiercel
from reference import read_metrics
from tiny import PROSE, make_tokenizer, write_model

FIGURES = ("router_loss", "busiest_expert", "unused_experts")


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(Path("model"), make_tokenizer("gpt2"))
    Path("data.txt").write_text(PROSE[:2000])


def train(out="out", **options):
    short = {"from_scratch": True, "steps": 3, "batch_size": 2, "seq_len": 16, "precision": "fp32"}
    return tiercel.train("model", "data.txt", out=out, **short | options)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (-1, "cannot be -1. It must be 0 or more"),
        ("nan", "takes a number"),
        (0.01, "this .* model has none. Leave it out"),
    ],
)
def test_a_weight_that_cannot_apply_is_refused(weight, message):
    for command in (train, lambda **options: tiercel.plan("model", **options)):
        with pytest.raises(tiercel.UserError, match=f"--router-loss.*{message}"):
            command(router_loss=weight)


def test_a_dense_run_says_nothing_of_routers(capsys):
    result = train(router_loss=0)
    assert [getattr(result, name) for name in FIGURES] == [None] * 3
    assert not read_metrics(Path("out"))[-1].keys() & FIGURES
    assert "router_loss" not in json.loads(Path("out/plan.json").read_text())
    assert "Routers" not in capsys.readouterr().err
    assert "--router-loss" not in Path("out/tiercel-run.json").read_text()
