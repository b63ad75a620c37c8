"""Experts are read as files store them, and saved in the same way."""

import re
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import save_file

import tiercel
from adapters import make_adapter
from families import CALM, MIXTURES, make_model
from reference import load_model, make_records, read_tensors, write_records

SHORT = CALM | {"steps": 2, "batch_size": 1}
EXPERTS = "model.layers.1.block_sparse_moe.experts"


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda family: make_model(tmp_path_factory.mktemp(family), MIXTURES[family]))


@pytest.fixture
def data(tmp_path):
    return write_records(tmp_path / "data.jsonl", make_records([37] * 2))


def with_tensors(folder, model, tensors):
    shutil.copytree(model, folder)
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
    return folder


def shapes_in(folder):
    return {name: tensor.shape for name, tensor in read_tensors(folder).items()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen3_moe"])
def test_either_layout_trains_alike_and_is_kept(tmp_path, model_of, data, family):
    released = model_of(family)
    held = load_model(released).state_dict()
    if MIXTURES[family].get("tie_word_embeddings"):
        del held["lm_head.weight"]
    as_held = with_tensors(tmp_path / "held", released, held)
    assert shapes_in(as_held) != shapes_in(released)
    trained = []
    for index, model in enumerate((released, as_held)):
        out, resumed, exported, merged = (tmp_path / f"{name}{index}" for name in "orem")
        tiercel.train(model, data, out=out, **SHORT, save_every=1, keep_checkpoints=2)
        start = out / "checkpoints/step-000001"
        tiercel.train(model, data, out=resumed, **SHORT, resume_from=start)
        tiercel.export(out, out=exported)
        tiercel.merge(make_adapter(tmp_path / f"adapter{index}", model), out=merged)
        assert shapes_in(out) == shapes_in(merged) == shapes_in(model)
        assert_same(read_tensors(resumed), read_tensors(out))
        assert_same(read_tensors(exported), read_tensors(out))
        trained.append(load_model(out).state_dict())
    assert_same(*trained)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss"])
def test_a_new_model_is_stored_as_save_pretrained_stores_it(tmp_path, model_of, data, family):
    out = tiercel.train(
        model_of(family), data, out=tmp_path / "out", **SHORT, from_scratch=True
    ).out
    assert shapes_in(out) == shapes_in(model_of(family))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_selection_bias_keeps_its_fp32(tmp_path, model_of, data, stored):
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    tensors = read_tensors(model_of("glm4_moe"))
    narrowed = {name: tensor.to(stored) for name, tensor in tensors.items()}
    model = with_tensors(tmp_path / "model", model_of("glm4_moe"), narrowed | {bias: tensors[bias]})
    options = SHORT | {"precision": "bf16", "save_dtype": "bf16", "save_every": 2}
    out = tiercel.train(model, data, out=tmp_path / "out", **options).out
    tiercel.export(out, out=tmp_path / "exported")
    for saved in map(read_tensors, (out, tmp_path / "exported")):
        assert_same(saved.pop(bias), tensors[bias])
        assert {tensor.dtype for tensor in saved.values()} == {torch.bfloat16}


def drop_one(tensors):
    del tensors[f"{EXPERTS}.3.w3.weight"]


def add_one(tensors):
    tensors[f"{EXPERTS}.5.w1.weight"] = tensors[f"{EXPERTS}.4.w1.weight"]


def transpose_one(tensors):
    tensors[f"{EXPERTS}.2.w2.weight"] = tensors[f"{EXPERTS}.2.w2.weight"].T.contiguous()


def spoil_one(tensors):
    tensors[f"{EXPERTS}.4.w2.weight"][-1, -1] = float("nan")


def stack_some(tensors):
    downs = [tensors.pop(f"{EXPERTS}.{expert}.w2.weight") for expert in range(5)]
    tensors[f"{EXPERTS}.down_proj"] = torch.stack(downs)


def store_twice(tensors):
    tensors[f"{EXPERTS}.down_proj"] = torch.zeros(5, *tensors[f"{EXPERTS}.0.w2.weight"].shape)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_one, f"lacks tensor {EXPERTS}.3.w3.weight"),
        (add_one, f"unexpected tensor {EXPERTS}.5.w1.weight"),
        (transpose_one, f"tensor {EXPERTS}.2.w2.weight has shape [23,"),
        (spoil_one, "experts.4.w2.weight holds a NaN"),
        (stack_some, f"two ways of storing experts: tensor {EXPERTS}.down_proj"),
        (store_twice, f"unexpected tensor {EXPERTS}.down_proj"),
    ],
)
def test_a_faulty_expert_is_refused_by_name(tmp_path, model_of, data, damage, message):
    tensors = read_tensors(model_of("mixtral"))
    damage(tensors)
    model = with_tensors(tmp_path / "model", model_of("mixtral"), tensors)
    with pytest.raises(tiercel.UserError, match=re.escape(message)):
        tiercel.train(model, data, out=tmp_path / "out", **SHORT)
