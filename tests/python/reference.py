"""Tiny models of every family, and the PyTorch training loop that Tiercel must agree with.

case = Case.make(tmp_path, "qwen3")
tiercel.train(case.model, case.data, out=out, **OPTIONS)
assert_agree(Run.read(out), case.reference())
"""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

transformers.logging.disable_progress_bar()

# A rate that moves the weights far beyond the tolerances, and a clip that every step reaches.
# With a smaller eps, rounding decides which way Adam moves the odd weight whose gradient is near 0.
OPTIONS = {
    "steps": 8,
    "seq_len": 37,
    "batch_size": 4,
    "no_shuffle": True,
    "precision": "fp32",
    "lr": 3e-3,
    "schedule": "constant",
    "weight_decay": 0.1,
    "clip": 0.5,
    "eps": 1e-6,
}
# PyTorch's grouped products take no awkward sizes.
LOADING = {"dtype": torch.float32, "experts_implementation": "eager"}

VOCABULARY = 211
PADDING_TOKEN = 2

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
_GPT2 = _COMMON | {"model_type": "gpt2", "n_embd": 45, "n_head": 9, "n_layer": 2, "n_positions": 67}
_LLAMA = _COMMON | {
    "model_type": "llama",
    "hidden_size": 54,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
_BIASES = {"attention_bias": True, "mlp_bias": True}
# With heads of 16, these leave some frequencies alone, slow some and blend one.
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

FAMILIES = {
    "gpt2": _GPT2,
    "llama": _LLAMA,
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 11},
    "qwen2": _LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 10},
    "smollm3": dict(_LLAMA, model_type="smollm3", no_rope_layers=[1, 0], pad_token_id=None),
    "granite": dict(
        _LLAMA,
        model_type="granite",
        embedding_multiplier=3.3,
        attention_multiplier=0.17,
        residual_multiplier=0.45,
        logits_scaling=0.6,
    ),
}
VARIANTS = FAMILIES | {
    "gpt2-untied": dict(
        _GPT2,
        tie_word_embeddings=False,
        n_inner=77,
        activation_function="gelu",
        scale_attn_by_inverse_layer_idx=True,
    ),
    "gpt2-unscaled": dict(_GPT2, scale_attn_weights=False, activation_function="silu"),
    "llama-biases": dict(_LLAMA, attention_bias=True, mlp_bias=True, num_key_value_heads=9),
    "llama-tied-padding": dict(_LLAMA, tie_word_embeddings=True, pad_token_id=PADDING_TOKEN),
    "llama-linear-rope": dict(
        _LLAMA, rope_scaling={"type": "linear", "factor": 3.0}, pad_token_id=PADDING_TOKEN
    ),
    "llama3": dict(_LLAMA, head_dim=16, rope_theta=5e5, rope_scaling=LLAMA3_SCALING),
    "llama3-parameters": dict(
        _LLAMA, head_dim=16, rope_parameters=LLAMA3_SCALING | {"rope_theta": 5e5}
    ),
    "qwen2-windows": dict(
        FAMILIES["qwen2"], use_sliding_window=True, sliding_window=5, max_window_layers=1
    ),
    "qwen3-layer-types": dict(
        FAMILIES["qwen3"],
        attention_bias=True,
        num_key_value_heads=1,
        use_sliding_window=True,
        sliding_window=7,
        layer_types=["sliding_attention", "full_attention"],
    ),
    # The window goes to the layer that does not rotate.
    "smollm3-windows": dict(
        FAMILIES["smollm3"] | _BIASES,
        no_rope_layers=[0, 1],
        use_sliding_window=True,
        sliding_window=5,
        tie_word_embeddings=False,
        pad_token_id=PADDING_TOKEN,
    ),
    "granite-tied-biases": dict(
        FAMILIES["granite"] | _BIASES,
        tie_word_embeddings=True,
        pad_token_id=PADDING_TOKEN,
        head_dim=10,
        embedding_multiplier=0.4,
        attention_multiplier=0.6,
        residual_multiplier=2.3,
        logits_scaling=1.7,
    ),
}


def write_config(folder, settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def make_model(folder, settings, dtype=torch.float32, **save_options):
    """Saves seeded weights, among which no bias is 0 and no norm weight is 1."""
    config = transformers.AutoConfig.from_pretrained(write_config(folder, settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        is_norm = weight.dim() == 1 and name.endswith("weight")
        deviation = 0.2 if weight.dim() == 1 else config.hidden_size**-0.5
        weight.data.normal_(float(is_norm), deviation, generator=generator)
    model.to(dtype).save_pretrained(folder, **save_options)
    return write_config(folder, settings)  # As it was spelled, and without the defaults.


def make_records(lengths, vocabulary=VOCABULARY):
    """Seeded token ids, of which low ones are frequent, so that there is something to learn."""
    generator = random.Random(0)
    return [[int(vocabulary * generator.random() ** 3) for _ in range(n)] for n in lengths]


def write_records(path, records):
    path.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in records))
    return path


def load_model(folder):
    """Loads in fp32 without dropout, and insists that no tensor is missing or left over."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **LOADING
    )
    assert not any(report.values()), report
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default kernel leaves the cap out.
    return model.eval()


def read_metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def read_tensors(folder):
    """What the files hold, by the names and in the dtypes that they hold it."""
    shards = [load_file(path) for path in folder.glob("*.safetensors")]
    return {name: tensor for shard in shards for name, tensor in shard.items()}


@dataclass
class Run:
    losses: list[float]
    grad_norms: list[float]
    rates: list[float]
    weights: dict[str, torch.Tensor]

    @classmethod
    def read(cls, out):
        """What Tiercel left in `out`, as `transformers` loads it."""
        metrics = read_metrics(out)
        columns = ([step[key] for step in metrics] for key in ("loss", "grad_norm", "lr"))
        return cls(*columns, load_model(out).state_dict())

    def last(self, steps):
        return Run(
            self.losses[-steps:], self.grad_norms[-steps:], self.rates[-steps:], self.weights
        )


def _make_scheduler(optimizer, options):
    warmup, steps = options.get("warmup", 0), options["steps"]
    if options["schedule"] == "constant":
        return transformers.get_constant_schedule_with_warmup(optimizer, warmup)
    if options["schedule"] == "linear":
        return transformers.get_linear_schedule_with_warmup(optimizer, warmup, steps)
    return transformers.optimization.get_cosine_with_min_lr_schedule_with_warmup(
        optimizer, warmup, steps, min_lr=options.get("min_lr", 0.0)
    )


def mean_loss(model, documents):
    """The mean over all targets of documents that do not see each other."""
    targets = sum(len(ids) - 1 for ids in documents)
    loss = 0
    for length in sorted({len(ids) for ids in documents} - {1}):
        alike = torch.tensor([ids for ids in documents if len(ids) == length])
        loss += model(alike, labels=alike, num_items_in_batch=targets, use_cache=False).loss
    return loss


def train_reference(model, batches, options, loss_of=mean_loss):
    """Trains a model or a folder with `tiercel.train`'s options. A batch is a step's documents."""
    if not isinstance(model, torch.nn.Module):
        model = load_model(model)
    named = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    parameters = list(named.values())
    decays = {name: named[name].dim() > 1 and not name.endswith("bias") for name in named}
    optimizer = torch.optim.AdamW(
        [
            {"params": [named[name] for name in named if decays[name]]},
            {"params": [named[name] for name in named if not decays[name]], "weight_decay": 0},
        ],
        lr=options["lr"],
        betas=options.get("betas", (0.9, 0.999)),
        eps=options.get("eps") or 1e-8,
        weight_decay=options["weight_decay"],
        fused=True,
    )
    scheduler = _make_scheduler(optimizer, options)
    run = Run([], [], [], model.state_dict())
    for documents in batches:
        loss = loss_of(model, documents)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, options["clip"] or float("inf"))
        run.losses.append(loss.item())
        run.grad_norms.append(norm.item())
        run.rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad(set_to_none=False)
    return run


@dataclass
class Case:
    """A model, and a data file of full rows."""

    model: Path
    data: Path
    records: list[list[int]]

    @classmethod
    def make(cls, folder, variant, *, seq_len=OPTIONS["seq_len"], rows=32, **settings):
        """`variant` is a key of VARIANTS, and `settings` change its config.json."""
        settings = VARIANTS[variant] | settings
        records = make_records([seq_len] * rows, settings["vocab_size"])
        model = make_model(folder / "model", settings)
        return cls(model, write_records(folder / "data.jsonl", records), records)

    def reference(self, model=None, loss_of=mean_loss, **changes):
        """PyTorch's run with OPTIONS and these changes to them."""
        options = OPTIONS | changes
        size, records = options["batch_size"], self.records
        batches = [
            [records[(step * size + row) % len(records)] for row in range(size)]
            for step in range(options["steps"])
        ]
        return train_reference(model or self.model, batches, options, loss_of)


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def assert_agree(run, reference, *, loss=2e-5, grad_norm=1e-4, weights=3e-4):
    """Compares two runs to these relative tolerances, which suit fp32."""
    assert run.losses == pytest.approx(reference.losses, rel=loss)
    assert run.grad_norms == pytest.approx(reference.grad_norms, rel=grad_norm)
    assert run.rates == pytest.approx(reference.rates, rel=1e-6, abs=1e-12)
    assert run.weights.keys() == reference.weights.keys()
    for name, expected in reference.weights.items():
        # Softmax cancels a key's bias. Its gradient is rounding noise, which Adam magnifies.
        slack = 30 if name.endswith(("c_attn.bias", "k_proj.bias")) else 1
        error = relative_error(run.weights[name], expected)
        assert error <= weights * slack, f"{name} is off by {error:.1e}"
