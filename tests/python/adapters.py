"""Adapters as peft makes, trains and loads them."""

import json
from dataclasses import replace

import peft
import torch
from safetensors.torch import load_file

from reference import LOADING, Run, load_model, read_metrics

WEIGHTS = "adapter_model.safetensors"


def make_adapter(folder, base, tokens=None, **settings):
    """Saves a seeded adapter whose B is not zero, with other rows for `tokens` in both tables."""
    torch.manual_seed(0)
    model = load_model(base)
    defaults = {
        "r": 5,
        "lora_alpha": 3,
        "target_modules": "all-linear",
        "task_type": "CAUSAL_LM",
        "init_lora_weights": False,
        "fan_in_fan_out": model.config.model_type == "gpt2",
    }
    if tokens and not model.config.tie_word_embeddings:
        tokens = {
            "wte" if defaults["fan_in_fan_out"] else "embed_tokens": tokens,
            "lm_head": tokens,
        }
    defaults["trainable_token_indices"] = tokens
    adapted = peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))
    for name, weight in adapted.named_parameters():
        if "trainable_tokens_delta" in name:
            weight.data.normal_(0, 0.1)
    adapted.save_pretrained(folder)
    return folder


def load_adapter(folder):
    """With the base model that it names. Insists that peft wants just the saved tensors."""
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, is_trainable=True, **LOADING)
    assert peft.get_peft_model_state_dict(model).keys() == load_file(folder / WEIGHTS).keys()
    return model.eval()


def read_settings(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def change_settings(folder, **changes):
    (folder / "adapter_config.json").write_text(json.dumps(read_settings(folder) | changes))


def read_run(out):
    metrics = read_metrics(out)
    columns = ([step[key] for step in metrics] for key in ("loss", "grad_norm", "lr"))
    return Run(*columns, peft.get_peft_model_state_dict(load_adapter(out)))


def train_in_peft(case, adapter, **changes):
    model = load_adapter(adapter)
    run = case.reference(model, **changes)
    return replace(run, weights=peft.get_peft_model_state_dict(model))
