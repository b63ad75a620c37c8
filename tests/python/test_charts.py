"""The TensorBoard log, as TensorBoard reads it, and the loss chart."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tiercel
from reference import read_metrics
from tiercel.charts import RunCharts
from tiercel.charts.loss_chart import BOTTOM, MOST_POINTS, OPENING, TOP, Curve, draw
from tiny import PROSE, make_tokenizer, write_model


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(**options):
    if not Path("model").exists():
        write_model(Path("model"), make_tokenizer("gpt2"))
        Path("data.txt").write_text(PROSE[:3000])
    tiercel.train("model", "data.txt", out="out", from_scratch=True, overwrite=True, **options)


def curves_of(chart):
    lines = ElementTree.fromstring(chart).iterfind("{*}polyline")
    return [[float(point.split(",")[1]) for point in line.get("points").split()] for line in lines]


@pytest.mark.parametrize("ranks", [1, 2])
def test_both_show_the_latest_run(ranks):
    train(steps=9)
    train(steps=5, lr=1e-2, ranks=ranks)
    metrics = read_metrics(Path("out"))
    log = EventAccumulator("out/tensorboard").Reload()
    for key, tag in {"loss": "train/loss", "lr": "train/learning_rate"}.items():
        assert [event.step for event in log.Scalars(tag)] == [1, 2, 3, 4, 5]
        assert [event.value for event in log.Scalars(tag)] == pytest.approx(
            [line[key] for line in metrics]
        )
    (heights,) = curves_of(Path("out/loss.svg").read_text())
    assert sorted(range(5), key=lambda i: -heights[i]) == sorted(
        range(5), key=lambda i: metrics[i]["loss"]
    )


def test_the_held_out_loss_starts_before_the_first_step():
    train(steps=45, holdout=0.2, eval_every=20, seq_len=16, batch_size=1)
    log = EventAccumulator("out/tensorboard").Reload()
    assert [event.step for event in log.Scalars("eval/loss")] == [0, 20, 40, 45]
    assert list(map(len, curves_of(Path("out/loss.svg").read_text()))) == [45, 4]


def test_a_log_that_cannot_be_written_costs_no_run(capsys):
    Path("out").mkdir()
    Path("out/tensorboard").write_text("in the way")
    train(steps=3)
    assert capsys.readouterr().err.count("TensorBoard log") == 1
    assert Path("out/model.safetensors").exists()


@given(st.lists(st.floats(0, 1e30), min_size=1, max_size=5), st.sampled_from([1, 1, 1, 700]))
def test_any_losses_stay_inside_a_chart_of_bounded_size(losses, repeats):
    curve = Curve("training")
    for step, loss in enumerate(losses * repeats, start=1):
        curve.add(step, loss)
    (heights,) = curves_of(draw([curve, Curve("held out")]))
    assert len(heights) <= MOST_POINTS
    assert TOP <= min(heights) <= max(heights) <= BOTTOM


def test_only_the_figures_of_routers_get_plots_of_their_own(tmp_path):
    def chart(**figures):
        lines = ({"step": step, "loss": 3 - step, **figures} for step in (1, 2))
        Path("metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        RunCharts(tmp_path, pytest.fail).stepped()
        return Path("loss.svg").read_text()

    assert "expert" not in chart()
    figures = {"router_loss": 2.25, "busiest_expert": 1.5, "unused_experts": 0.0}
    drawn = chart(**figures)
    assert drawn.startswith(OPENING) and "Busiest expert 1.5" in drawn
    assert list(map(len, curves_of(drawn))) == [2] * 4
    log = EventAccumulator("tensorboard").Reload()
    assert {name: log.Scalars(f"experts/{name}")[-1].value for name in figures} == figures
