"""`--router-loss` as an option, and the routers' figures. test_families.py has the arithmetic."""

import json
from pathlib import Path

import pytest

import tiercel
from reference import read_metrics
from tiercel.planning.text import describe
from tiny import PROSE, make_tokenizer, write_model

FIGURES = ("router_loss", "busiest_expert", "unused_experts")
NO_ADVICE = {"runners_up": [], "advice": []}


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


def give_experts(**settings):
    config = json.loads(Path("model/config.json").read_text())
    config |= {"model_type": "mixtral", "num_key_value_heads": 2, "num_local_experts": 5}
    config |= {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.25}
    Path("model/config.json").write_text(json.dumps(config | settings))


def test_the_weight_is_the_options_or_what_the_configuration_asks_for(capsys):
    first_losses = {}
    for asks, option, weight, source in [
        (False, None, 0, "since config.json asks for none"),
        (True, None, 0.25, "from config.json"),
        (True, 0.5, 0.5, "from --router-loss"),
    ]:
        give_experts(output_router_logits=asks)
        result = train(router_loss=option, overwrite=True)
        line = f"load-balancing loss of weight {weight}, {source}"
        assert line in capsys.readouterr().err
        assert line in describe(json.loads(Path("out/plan.json").read_text()) | NO_ADVICE)
        first, *_, last = read_metrics(Path("out"))
        assert [getattr(result, name) for name in FIGURES] == [last[name] for name in FIGURES]
        first_losses[weight] = first["loss"]
        assert first["loss"] - first_losses[0] == pytest.approx(weight * first["router_loss"], 1e-4)


def test_resuming_takes_the_weight_up_and_notices_another():
    give_experts()
    expected = train("whole", router_loss=0.5)
    with pytest.raises(tiercel.Paused):
        train(router_loss=0.5, time_limit="0.01s")
    with pytest.raises(tiercel.UserError, match=r"--router-loss \(was 0.5, is 0\).*allow-changes"):
        train(resume=True, router_loss=0)
    resumed = train(resume=True)
    assert (resumed.loss, resumed.router_loss) == (expected.loss, expected.router_loss)
