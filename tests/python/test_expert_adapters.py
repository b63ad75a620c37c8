"""Adapters on experts and routers pass between Tiercel and peft."""

import re
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiercel
from adapters import WEIGHTS, change_settings, load_adapter, make_adapter, read_settings
from families import CALM, MIXTURES, make_model
from reference import load_model, make_records, read_tensors, write_records

RECORDS = make_records([37] * 2)
SHORT = CALM | {"steps": 2, "batch_size": 2, "lr": 0.03}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]

pytestmark = pytest.mark.filterwarnings("error:.*(missing adapter keys|was matched|did not match)")


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda family: make_model(tmp_path_factory.mktemp(family), MIXTURES[family]))


@pytest.fixture
def data(tmp_path):
    return write_records(tmp_path / "data.jsonl", RECORDS)


def assert_acts_as_in_peft(adapter, data, merged):
    """Applied beside the weights, and merged into them."""
    model, ids = load_adapter(adapter), torch.tensor(RECORDS)
    with torch.no_grad():
        expected = model(ids, labels=ids).loss.item()
    found = tiercel.eval(adapter, data, seq_len=37, precision="fp32").loss
    assert found == pytest.approx(expected, rel=2e-6)
    weights = load_model(tiercel.merge(adapter, out=merged)).state_dict()
    torch.testing.assert_close(weights, model.merge_and_unload().state_dict(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "targets", "modules", "parameters"),
    [
        ("mixtral", "w1,w3,gate", [], ["mlp.gate.weight", STACKS[0]]),
        ("qwen3_moe", "down_proj", ["mlp.down_proj"], STACKS[1:]),
        ("granitemoe", "input_linear,output_linear,v_proj", ["v_proj"], STACKS),
        ("gpt_oss", "experts,router", [], ["mlp.router.weight", *STACKS]),
        ("gemma4-experts", "router,gate_up_proj", [], ["router.proj.weight", STACKS[0]]),
        ("glm4_moe", "shared_experts.up_proj", ["shared_experts.up_proj"], None),
        (
            "glm4_moe",
            "gate_proj,up_proj,router",
            ["mlp.gate_proj", "mlp.up_proj", "shared_experts.gate_proj", "shared_experts.up_proj"],
            ["mlp.gate.weight", STACKS[0]],
        ),
    ],
)
def test_a_new_adapter_loads_in_peft(
    tmp_path, model_of, data, family, targets, modules, parameters
):
    options = SHORT | {"lora": 3, "lora_targets": targets.split(","), "save_every": 2}
    out = tiercel.train(model_of(family), data, out=tmp_path / "out", **options).out
    settings = read_settings(out)
    assert (settings["target_modules"], settings.get("target_parameters")) == (modules, parameters)
    assert all(factor.any() for factor in load_file(out / WEIGHTS).values())
    assert_acts_as_in_peft(out, data, tmp_path / "merged")
    tiercel.export(out, out=tmp_path / "exported")
    assert (tmp_path / "exported" / WEIGHTS).read_bytes() == (out / WEIGHTS).read_bytes()


def test_all_linear_leaves_the_router_out(tmp_path, model_of, data):
    out = tiercel.train(model_of("glm4_moe"), data, out=tmp_path / "out", **SHORT, lora=3).out
    settings = read_settings(out)
    assert settings["target_parameters"] == STACKS
    assert {"q_proj", "shared_experts.down_proj"} < set(settings["target_modules"])


def assert_goes_on(tmp_path, adapter, data, rank):
    """Training starts from what peft computes, and saves what peft computes."""
    assert_acts_as_in_peft(adapter, data, tmp_path / "merged")
    out = tiercel.train(adapter, data, out=tmp_path / "out", **SHORT | {"lr": 1e-12}, lora=rank).out
    ids = torch.tensor(RECORDS)
    expected = load_model(tmp_path / "merged")(ids).logits
    torch.testing.assert_close(load_adapter(out)(ids).logits, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "settings", "rank"),
    [
        ("glm4_moe", {}, 10),  # For all-linear, peft doubles the rank of gate_up_proj.
        ("mixtral", {"target_modules": ["w1", "w3", "q_proj"], "use_rslora": True}, 10),
        ("gpt_oss", {"target_parameters": STACKS, "rank_pattern": {STACKS[0]: 2}}, 5),
        ("granitemoe", {"target_parameters": STACKS[1:], "alpha_pattern": {"down_proj": 7}}, 5),
    ],
)
def test_an_adapter_from_peft_is_read(tmp_path, model_of, data, family, settings, rank):
    adapter = make_adapter(tmp_path / "adapter", model_of(family), **settings)
    assert_goes_on(tmp_path, adapter, data, rank)


def test_factors_for_each_expert_are_read_as_transformers_4_had_them(tmp_path, model_of, data):
    adapter = make_adapter(tmp_path / "adapter", model_of("mixtral"), target_modules=["q_proj"])
    change_settings(adapter, target_modules=["w1", "w2", "w3", "gate"])
    factors, expected = {}, read_tensors(model_of("mixtral"))
    for name, weight in expected.items():
        if "block_sparse_moe" in name:
            a, b = torch.randn(5, weight.shape[1]) / 8, torch.randn(len(weight), 5) / 8
            start = "base_model.model." + name.removesuffix("weight")
            factors |= {start + "lora_A.weight": a, start + "lora_B.weight": b}
            expected[name] = weight + 3 / 5 * b @ a
    save_file(factors, adapter / WEIGHTS)
    torch.testing.assert_close(read_tensors(tiercel.merge(adapter, out=tmp_path / "m")), expected)
    out = tiercel.train(adapter, data, out=tmp_path / "out", **SHORT | {"lr": 1e-12}, lora=10).out
    torch.testing.assert_close(read_tensors(tiercel.merge(out, out=tmp_path / "again")), expected)

    missing = "base_model.model.model.layers.1.block_sparse_moe.experts.2.w3.lora_B.weight"
    del factors[missing]
    save_file(factors, adapter / WEIGHTS)
    with pytest.raises(tiercel.UserError, match=re.escape(f"lacks tensor {missing}")):
        tiercel.merge(adapter, out=tmp_path / "refused")


@pytest.mark.parametrize("pattern", ["q_proj", "down_proj", "experts.(up|down)_proj"])
def test_a_pattern_that_is_not_for_stacks_alone_is_refused(tmp_path, model_of, pattern):
    adapter = make_adapter(tmp_path / "adapter", model_of("glm4_moe"))
    change_settings(adapter, alpha_pattern={pattern: 9})
    with pytest.raises(tiercel.UserError, match="`alpha_pattern` is"):
        tiercel.merge(adapter, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("w3", "only a part of .*experts.gate_up_proj.*name both"),
        ("experts.1.w2", "Choose among .*router, experts, gate_up_proj, down_proj"),
    ],
)
def test_a_target_that_cannot_be_had_is_refused(tmp_path, model_of, data, target, message):
    with pytest.raises(tiercel.UserError, match=message):
        tiercel.train(
            model_of("mixtral"), data, out=tmp_path / "out", lora=3, lora_targets=[target]
        )
