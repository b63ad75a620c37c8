"""The keys of config.json mean what they mean to `transformers`, also when they are absent."""

import pytest
import torch
import transformers

import families
import tiercel
from reference import (
    FAMILIES,
    LLAMA3_SCALING,
    OPTIONS,
    Case,
    Run,
    assert_agree,
    load_model,
    make_model,
    make_records,
    mean_loss,
    read_metrics,
    write_config,
    write_records,
)

SIZES = {"hidden_size": 48, "intermediate_size": 31, "num_attention_heads": 8, "vocab_size": 211}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2}
SMOLLM3 = SIZES | {"model_type": "smollm3", "num_hidden_layers": 5, "pad_token_id": None}
GRANITE = SIZES | {"model_type": "granite", "num_hidden_layers": 2}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
FIRST_SLIDES = ["sliding_attention", *["full_attention"] * 4]

SETTINGS = {
    "smollm3, defaults": SMOLLM3,
    "smollm3, nulls": SMOLLM3
    | dict.fromkeys(["num_key_value_heads", "no_rope_layers", "layer_types", "rope_parameters"]),
    "smollm3, an interval": SMOLLM3 | {"no_rope_layer_interval": 2},
    "smollm3, no rotation at all": SMOLLM3 | {"no_rope_layer_interval": 1},
    "smollm3, a longer list over the interval": SMOLLM3
    | {"no_rope_layers": [0, 1, 1, 1, 0, 0, 1], "no_rope_layer_interval": 2},
    "smollm3, windows by the interval": SMOLLM3 | WINDOW | {"max_window_layers": 1},
    "smollm3, windows by their types": SMOLLM3 | WINDOW | {"layer_types": FIRST_SLIDES},
    "smollm3, a window that is off": SMOLLM3 | {"sliding_window": 5},
    "smollm3, scaled rope of the default base": SMOLLM3
    | {"head_dim": 16, "rope_parameters": LLAMA3_SCALING},
    "smollm3, as SmolLM3-3B": SMOLLM3
    | {
        "architectures": ["SmolLM3ForCausalLM"],
        "layer_types": ["full_attention"] * 5,
        "no_rope_layers": [1, 1, 1, 0, 1],
        "max_window_layers": 28,
        "pretraining_tp": 2,
        "rope_scaling": None,
        "rope_theta": 5e6,
        "sliding_window": None,
        "use_sliding_window": False,
    },
    "granite, defaults": GRANITE,
    "granite, whole numbers": GRANITE
    | dict.fromkeys(["embedding_multiplier", "attention_multiplier", "residual_multiplier"], 2)
    | {"logits_scaling": 3},
    "granite, only a bias of the MLP": GRANITE | {"mlp_bias": True, "residual_multiplier": 0.3},
    "granite, as Granite 3.3 2B": GRANITE
    | {
        "architectures": ["GraniteForCausalLM"],
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.015625,
        "residual_multiplier": 0.22,
        "logits_scaling": 8.0,
        "num_key_value_heads": 2,
        "pad_token_id": 0,
        "rms_norm_eps": 1e-5,
        "rope_scaling": None,
        "rope_theta": 1e7,
        "tie_word_embeddings": True,
    },
}


def loss_in_transformers(folder, records):
    with torch.no_grad():
        return mean_loss(load_model(folder), records).item()


@pytest.mark.parametrize("name", SETTINGS)
def test_the_loss_agrees_and_the_saved_model_keeps_it(tmp_path, name):
    model = make_model(tmp_path / "model", SETTINGS[name])
    records = make_records([OPTIONS["seq_len"]] * OPTIONS["batch_size"])
    data, out = write_records(tmp_path / "data.jsonl", records), tmp_path / "out"
    tiercel.train(model, data, out=out, **OPTIONS | {"steps": 1, "lr": 0})
    expected = loss_in_transformers(model, records)
    assert read_metrics(out)[0]["loss"] == pytest.approx(expected, rel=1e-6)
    assert loss_in_transformers(out, records) == pytest.approx(expected, rel=1e-6)


def test_smollm3_has_no_window_unless_one_is_given(tmp_path):
    """Mistral's and Qwen's would be 4,096 tokens."""
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    settings = {"num_hidden_layers": 1, "no_rope_layers": [0], "use_sliding_window": True}
    model = make_model(tmp_path / "model", SMOLLM3 | sizes | settings)
    records = [[7] * 300 + make_records([4300])[0]]
    data = write_records(tmp_path / "data.jsonl", records)
    loss = tiercel.eval(model, data, seq_len=4600, batch_size=1, precision="fp32").loss
    assert loss == pytest.approx(loss_in_transformers(model, records), rel=1e-6)


def test_smollm3_has_a_padding_token_unless_it_is_null(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 4}
    settings = {"model_type": "smollm3", "num_hidden_layers": 1, "tie_word_embeddings": False}
    model = make_model(tmp_path / "model", sizes | settings)
    records = [[5, transformers.SmolLM3Config().pad_token_id, 9, 7]]
    case = Case(model, write_records(tmp_path / "data.jsonl", records), records)
    changes = {"steps": 2, "seq_len": 4, "batch_size": 1}
    tiercel.train(model, case.data, out=tmp_path / "out", **OPTIONS | changes)
    assert_agree(Run.read(tmp_path / "out"), case.reference(**changes))


NEWER_TYPES = ["qwen3_5_text", "gemma4_text", "gemma4_unified_text", "gemma3_text", "gemma2"]
NEWER_TYPES += ["lfm2", "olmo2", "olmo3", "gpt_neox"]
_FEW = {"num_hidden_layers": 4, "moe_intermediate_size": 5}
_LATENT = {"num_key_value_heads": 8, "kv_lora_rank": 9, "q_lora_rank": 7, "n_routed_experts": 16}
_QWEN = {"num_experts": 11, "shared_expert_intermediate_size": 5, "linear_key_head_dim": 3}
_QWEN |= {"linear_value_head_dim": 3, "head_dim": 16}
# Only what keeps them small. config_test.cpp counts the parameters at their default sizes.
SMALL_MIXTURES = {
    "deepseek_v3": _FEW | _LATENT | {"n_routed_experts": 24},
    "glm4_moe": _FEW | {"n_routed_experts": 9},
    "glm4_moe_lite": _FEW | _LATENT | {"num_hidden_layers": 2},
    "gpt_oss": {"num_hidden_layers": 2, "num_experts": 5},
    "granitemoe": {"num_hidden_layers": 1},
    "mixtral": {"num_hidden_layers": 1},
    "qwen3_5_moe_text": _FEW | _QWEN,
    "qwen3_moe": _FEW | {"num_hidden_layers": 1, "num_experts": 9},
    "qwen3_next": _FEW | _QWEN,
}


@pytest.mark.parametrize("family", [*NEWER_TYPES, *SMALL_MIXTURES])
def test_absent_keys_mean_what_transformers_fills_in(tmp_path, capsys, family):
    """With enough layers for each family's pattern of kinds."""
    settings = SIZES | {"model_type": family, "hidden_size": 64, "num_hidden_layers": 7}
    settings |= SMALL_MIXTURES.get(family, {})
    if family == "gemma4_text":
        settings["vocab_size_per_layer_input"] = SIZES["vocab_size"]
    model = families.make_model(tmp_path / "model", settings)
    records = make_records([19])
    data = write_records(tmp_path / "data.jsonl", records)
    loss = tiercel.eval(model, data, precision="fp32").loss
    assert loss == pytest.approx(loss_in_transformers(model, records), rel=2e-6)

    transformers.AutoConfig.from_pretrained(model).save_pretrained(model)
    assert tiercel.eval(model, data, precision="fp32").loss == loss
    assert "warning" not in capsys.readouterr().err


def test_evaluation_names_an_unknown_key_and_not_dropout(tmp_path, capsys):
    model = make_model(tmp_path / "model", GRANITE | {"clip_qkv": 8, "attention_dropout": 0.1})
    tiercel.eval(model, write_records(tmp_path / "data.jsonl", make_records([9])))
    said = capsys.readouterr().err
    assert "no effect on this granite model: clip_qkv" in said
    assert "asks for dropout" not in said


@pytest.mark.parametrize("family", ["smollm3", "granite", "ministral3", "phi3", *NEWER_TYPES])
def test_absent_sizes_are_those_of_transformers(tmp_path, family):
    folder = write_config(tmp_path, {"model_type": family})
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    # Tiercel counts Gemma 4's stored scales, which are buffers there.
    scales = sum(name.endswith("layer_scalar") for name, _ in model.named_buffers())
    parameters = model.num_parameters() + scales
    job = {"cluster": "h100-server", "ranks": 1, "lora": 1, "batch_size": 1, "steps": 1}
    plan = tiercel.plan(folder, seq_len=16, **job)
    assert (plan["parameters"], plan["layers"]) == (parameters, config.num_hidden_layers)
    with pytest.raises(tiercel.UserError, match=str(config.max_position_embeddings)):
        tiercel.plan(folder, seq_len=config.max_position_embeddings + 1, **job)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("smollm3", "no_rope_layers", [1]),
        ("smollm3", "no_rope_layers", ["yes", "no"]),
        ("smollm3", "no_rope_layers", 4),
        ("smollm3", "no_rope_layer_interval", 0),
        ("smollm3", "layer_types", ["full_attention"]),
        ("smollm3", "layer_types", ["sliding_attention"] * 2),  # Without a window.
        ("granite", "logits_scaling", 0),
        ("granite", "embedding_multiplier", "12"),
        ("granite", "residual_multiplier", 1e300),
        ("granite", "architectures", ["GraniteMoeForCausalLM"]),
    ],
    ids=str,
)
def test_a_value_that_cannot_work_is_named(tmp_path, family, key, value):
    settings = FAMILIES[family] | {"no_rope_layers": None, key: value}
    model = write_config(tmp_path / "model", settings)
    data = write_records(tmp_path / "data.jsonl", make_records([9]))
    with pytest.raises(tiercel.UserError, match=f"config.json: `{key}` is"):
        tiercel.train(model, data, out=tmp_path / "out", from_scratch=True, **OPTIONS)
