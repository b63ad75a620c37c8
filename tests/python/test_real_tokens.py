"""Padding and empty rows are not computed, and that changes nothing that is learned."""

import json

import pytest

import jobs
import tiercel
from ragged import IGNORED, ONE_EPOCH, RaggedCase, masked_loss
from reference import FAMILIES, Run, assert_agree, load_model, read_metrics
from tiercel.planning.text import facts

# The last step has one row, so it has empty rows, micro-batches and groups.
ROWS, BATCH = 25, 8


def train(case, out, **changes):
    tiercel.train(case.model, case.data, out=out, **ONE_EPOCH | {"batch_size": BATCH} | changes)
    return out


@pytest.mark.numeric
@pytest.mark.parametrize("family", FAMILIES)
def test_ragged_rows_match_transformers(tmp_path, family):
    case = RaggedCase.make(tmp_path, family, ROWS)
    reference = case.reference(BATCH)
    for micro_batch, group in ((8, 1), (3, 3), (2, 1)):
        out = train(case, tmp_path / f"out{micro_batch}", micro_batch=micro_batch, group=group)
        assert_agree(Run.read(out), reference)


@pytest.mark.parametrize("group", [1, 4])
def test_the_placement_of_ragged_rows_changes_no_bit(tmp_path, monkeypatch, group):
    case = RaggedCase.make(tmp_path, "qwen3", ROWS)
    options = {"precision": "bf16", "micro_batch": 2, "group": group}
    resident = train(case, tmp_path / "resident", **options)
    monkeypatch.setenv("TIERCEL_ARENA", "smallest")
    spilled = train(case, tmp_path / "spilled", **options)
    weights = [(out / "model.safetensors").read_bytes() for out in (resident, spilled)]
    assert weights[0] == weights[1]
    *_, full, short = read_metrics(spilled)
    assert 0 < short["bytes_written"] < full["bytes_written"]


def test_ragged_rows_on_grids_match_transformers(tmp_path):
    # With so large a vocabulary, a step of one group looks its tokens up at their owners.
    case = RaggedCase.make(tmp_path, "llama", ROWS, vocab_size=2500)
    run = ONE_EPOCH | {"model": case.model, "data": case.data, "batch_size": BATCH, "threads": 1}
    layouts = {
        "owners": {"grid": (2, 1, 2, 1), "micro_batch": 2, "group": 2},
        "layers": {"grid": (2, 2, 1, 1), "micro_batch": 3, "group": 3},
        "groups": {"grid": (1, 2, 2, 1), "micro_batch": 1, "group": 1},
    }
    calls = {name: run | layout | {"out": tmp_path / name} for name, layout in layouts.items()}
    errors = jobs.train_in_one_job(jobs.launcher(4), calls, tmp_path)
    reference = case.reference(BATCH)
    for name in calls:
        assert errors[name] == [None] * 4
        assert_agree(Run.read(tmp_path / name), reference)


def test_evaluation_of_ragged_rows_matches_transformers(tmp_path):
    case = RaggedCase.make(tmp_path, "gpt2", ROWS)
    result = tiercel.eval(case.model, case.data, seq_len=67, micro_batch=3, precision="fp32")
    expected = masked_loss(load_model(case.model), case.records).item()
    assert result.loss == pytest.approx(expected, rel=2e-5)


def test_the_plan_counts_real_tokens(tmp_path):
    case = RaggedCase.make(tmp_path, "llama", ROWS)
    out = train(case, tmp_path / "out")
    plan, metrics = json.loads((out / "plan.json").read_text()), read_metrics(out)
    targets = sum(label != IGNORED for record in case.records for label in record["labels"])
    tokens = sum(step["tokens"] for step in metrics)
    assert plan["step_tokens"] * plan["steps"] == pytest.approx(tokens, rel=0.05)
    assert plan["step_target_tokens"] * plan["steps"] == pytest.approx(targets, rel=0.05)
    rate = plan["step_tokens"] / plan["step_seconds"]
    assert f" {rate:,.0f} tokens/s" in dict(facts(plan))["Step"]
