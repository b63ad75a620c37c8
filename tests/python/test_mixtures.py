"""Mixtures of experts at their edges. test_families.py has the comparisons for each family."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import jobs
import tiercel
from adapters import WEIGHTS
from families import CALM, MIXTURES, FamilyCase, make_model
from reference import (
    Run,
    assert_agree,
    load_model,
    make_records,
    read_metrics,
    read_tensors,
    write_records,
)


def change_tensors(model, change):
    tensors = {name: t.clone() for name, t in load_file(model / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, model / "model.safetensors")


def test_one_expert_gets_every_token_and_another_none(tmp_path):
    def bias_the_choice(tensors):
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][[1, 4]] = torch.tensor([9.0, -9])

    case = FamilyCase.make(tmp_path, "glm4_moe")
    change_tensors(case.model, bias_the_choice)
    out = tiercel.train(case.model, case.data, out=tmp_path / "out", **CALM, micro_batch=1).out
    assert_agree(Run.read(out), case.reference())
    # A token chooses three of six. The idle expert keeps the other one of its group idle too.
    for step in read_metrics(out):
        assert (step["busiest_expert"], step["unused_experts"]) == pytest.approx((2, 2 / 6))
    idle = "model.layers.1.mlp.experts.4.up_proj.weight"
    decay = (1 - CALM["lr"] * CALM["weight_decay"]) ** CALM["steps"]
    expected = decay * read_tensors(case.model)[idle]
    torch.testing.assert_close(read_tensors(out)[idle], expected, rtol=2e-6, atol=0)


def test_a_router_that_overflows_skips_its_step_and_leaves_no_trace(tmp_path):
    rare = 210

    def overflow_at_the_rare_token(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][rare, 0] = 100
        tensors["model.layers.0.self_attn.o_proj.weight"][0] = 0
        tensors["model.layers.0.block_sparse_moe.gate.weight"][:, 0] = 3e38

    model = make_model(tmp_path / "model", MIXTURES["mixtral"] | {"num_hidden_layers": 1})
    change_tensors(model, overflow_at_the_rare_token)
    first, second, third = make_records([37] * 3, rare)
    second[20] = rare
    # The gradient of what comes before that router would overflow in every step.
    options = CALM | {"batch_size": 1, "lora": 2, "lora_targets": ["experts"], "router_loss": 0.1}
    for name, records in (("with", [first, second, third]), ("without", [first, third])):
        data = write_records(tmp_path / f"{name}.jsonl", records)
        tiercel.train(model, data, out=tmp_path / name, **options | {"steps": len(records)})
    assert [step.get("skipped") for step in read_metrics(tmp_path / "with")] == [None, True, None]
    assert (tmp_path / "with" / WEIGHTS).read_bytes() == (
        tmp_path / "without" / WEIGHTS
    ).read_bytes()


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_the_loss_that_config_json_asks_for_is_that_of_the_models_class(tmp_path, family):
    """The first adds a load-balancing loss, and the second has none."""
    model = make_model(tmp_path / "model", MIXTURES[family] | {"output_router_logits": True})
    records = make_records([37] * 4)
    data = write_records(tmp_path / "data.jsonl", records)
    out = tiercel.train(model, data, out=tmp_path / "out", **CALM | {"steps": 1}).out
    ids = torch.tensor(records)
    expected = load_model(model)(ids, labels=ids).loss.item()
    assert read_metrics(out)[0]["loss"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("family", "layer"), [("deepseek_v3", "model.layers.2"), ("qwen3_next", "mtp.layers.0")]
)
def test_a_layer_that_predicts_further_tokens_is_carried_along(tmp_path, family, layer):
    model = make_model(tmp_path / "model", MIXTURES[family])
    names = ("eh_proj.weight", "mlp.experts.0.up_proj.weight")
    extra = {f"{layer}.{name}": torch.randn(3, 5).half() for name in names}
    change_tensors(model, lambda tensors: tensors.update(extra))
    data = write_records(tmp_path / "data.jsonl", make_records([37] * 4))
    saved = read_tensors(
        tiercel.train(model, data, out=tmp_path / "out", **CALM | {"steps": 1}).out
    )
    assert saved.keys() == read_tensors(model).keys()
    torch.testing.assert_close({name: saved[name] for name in extra}, extra, rtol=0, atol=0)


def test_experts_in_place_train_the_same_model_and_resume_anywhere(tmp_path):
    model = make_model(tmp_path / "model", MIXTURES["mixtral"] | {"num_local_experts": 4})
    data = write_records(tmp_path / "data.jsonl", make_records([37, 20, 15, 9, 30] * 4))
    held_out = write_records(tmp_path / "held-out.jsonl", make_records([37, 25, 31]))
    run = CALM | {"model": model, "data": data, "eval_data": held_out, "threads": 1, "steps": 4}
    run |= {"batch_size": 3, "router_loss": 0.1, "save_every": 2, "keep_checkpoints": 2}
    resumed = {"resume_from": tmp_path / "in-place" / "checkpoints" / "step-000002"}
    changes = {
        "gathered": {"grid": "1,1,2,1", "experts": "gathered"},
        "in-place": {"grid": "1,1,2,1", "experts": "in-place"},
        "as-saved": resumed,
        "elsewhere": resumed | {"grid": "2,1,1,1"},
    }
    calls = {name: run | {"out": tmp_path / name} | changes[name] for name in changes}
    errors = jobs.train_in_one_job(jobs.launcher(2), calls, tmp_path)
    assert errors == {name: [None, None] for name in calls}

    plans = [json.loads((tmp_path / name / "plan.json").read_text()) for name in calls]
    assert [plan.get("experts") for plan in plans] == ["gathered", "in-place", "in-place", None]
    gathered, in_place, as_saved, elsewhere = (Run.read(tmp_path / name) for name in calls)
    assert_agree(in_place, gathered)
    assert_agree(elsewhere.last(2), gathered.last(2))
    assert_agree(as_saved.last(2), in_place.last(2), loss=0, grad_norm=0, weights=0)
    expected, actual = (
        [steps[0]["initial_eval_loss"], steps[-1]["eval_loss"]]
        for steps in (read_metrics(tmp_path / name) for name in ("gathered", "in-place"))
    )
    assert actual == pytest.approx(expected, rel=2e-5)
