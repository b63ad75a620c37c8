"""Tiny models of awkward sizes, and one training loop that runs with or without `parallelize`."""

import contextlib
import functools
from dataclasses import dataclass
from types import SimpleNamespace

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.integrations.moe import use_experts_implementation

import tiercel.torch

ROWS, LENGTH, TOKENS = 9, 7, 53
CLIP = 0.25
GPT2 = {"n_embd": 15, "n_head": 3, "n_inner": 23, "n_layer": 1, "n_positions": 16}
NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
GROUPED = {
    "hidden_size": 27,
    "intermediate_size": 29,
    "num_hidden_layers": 1,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 4,
}
EVEN = GROUPED | {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}


def causal_model(kind, **settings):
    common = {"vocab_size": TOKENS, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
    return kind(kind.config_class(**common | settings))


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up, self.down = (
            nn.Linear(width, 7),
            nn.Linear(width, 7),
            nn.Linear(7, width),
        )

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Leaky(Gated):
    """No MLP, since its inner values meet each other."""

    def forward(self, x):
        return self.down(self.gate(x).softmax(-1) * self.up(x))


class Oddities(nn.Module):
    """What a model may do with its linear layers."""

    def __init__(self, width=10):
        super().__init__()
        self.table = nn.Embedding(TOKENS, width, padding_idx=TOKENS - 2)
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.scaled = Scaled(width, width)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(width, width))
        self.plain = nn.Sequential(nn.Linear(width, 13), nn.ReLU(True), nn.Linear(13, width))
        self.stepped = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
        self.gated, self.leaky = Gated(width), Leaky(width)
        self.aliased = nn.ModuleList([nn.Linear(width, width)])
        self.twice = nn.Linear(width, width, bias=False)
        self.narrow, self.wide = nn.Linear(width, 1), nn.Linear(1, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.unused = nn.Linear(width, width)
        self.head = nn.Linear(width, TOKENS)
        self.head.weight = self.table.weight

    def forward(self, input_ids, labels):
        x = self.table(input_ids)
        x = x + self.attention(x, x, x)[0] + self.scaled(x) + self.normed(x)
        x = x + self.plain(x) + self.gated(x) + self.leaky(x) + self.wide(self.narrow(x))
        for layer in self.stepped:
            x = x + layer(x)
        for layer in self.aliased:
            x = F.linear(F.layer_norm(x, x.shape[-1:]), layer.weight, layer.bias)
        logits = self.head(self.frozen(self.twice(self.twice(x).relu_())))
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return {"loss": loss}


@use_experts_implementation(has_gate=False)
class _Experts(nn.Module):
    def __init__(self, _config):
        super().__init__()
        torch.manual_seed(0)
        self.up_proj, self.down_proj = (nn.Parameter(torch.randn(3, *s)) for s in [(5, 4), (4, 5)])
        self.act_fn = nn.Tanh()


class Ungated(_Experts):
    """Three experts without gates, for rows of four values."""

    def __init__(self):
        super().__init__(SimpleNamespace(_experts_implementation="batched_mm"))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.router = Ungated(), nn.Linear(4, 3)

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        return self.experts(x, chosen, weights)


def _adapted():
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"])
    return peft.get_peft_model(MODELS["mistral"](), config)


def _mixture(family, **settings):
    """Five experts of an odd width, and the router's loss where the family has one."""
    sizes = EVEN | {"hidden_size": 18, "intermediate_size": 7, "num_experts_per_tok": 2}
    common = {"vocab_size": TOKENS, "pad_token_id": 0, "use_cache": False}
    config = transformers.AutoConfig.for_model(family, **common | sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def _adapted_experts():
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], target_parameters=["down_proj"])
    return peft.get_peft_model(MODELS["mixtral"](), config)


BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
LOCAL = BALANCED | {"num_local_experts": 5, "experts_implementation": "eager"}
QWEN = {"num_experts": 5, "moe_intermediate_size": 7, "experts_implementation": "batched_mm"}
HYBRID = QWEN | BALANCED | {
    "head_dim": 8, "shared_expert_intermediate_size": 5, "layer_types": ["full_attention"],
}  # fmt: skip
SIGMOID = {
    "n_routed_experts": 9, "n_group": 3, "topk_group": 2, "moe_intermediate_size": 3,
    "first_k_dense_replace": 0, "experts_implementation": "eager",
}  # fmt: skip
LATENT = SIGMOID | {
    "q_lora_rank": 5, "kv_lora_rank": 6, "qk_rope_head_dim": 4, "qk_nope_head_dim": 3,
    "v_head_dim": 5, "num_key_value_heads": 4,
}  # fmt: skip
MIXTURES = {
    # Its sizes suit the default, grouped_mm, and most of its experts get no token.
    "qwen3_moe": BALANCED | {"hidden_size": 16, "num_experts": 67, "moe_intermediate_size": 12},
    "qwen3_next": HYBRID,
    "qwen3_5_moe_text": HYBRID,
    "gpt_oss": LOCAL | {"swiglu_limit": 0.5},
    "gemma4_text": QWEN | {
        "enable_moe_block": True, "top_k_experts": 2, "global_head_dim": 8,
        "hidden_size_per_layer_input": 0, "layer_types": ["full_attention"],
    },
    "glm4_moe": SIGMOID | {"use_qk_norm": True},
    "glm4_moe_lite": LATENT | {"mlp_layer_types": ["sparse"]},
    "deepseek_v3": LATENT,
    "granitemoe": LOCAL,
    "mixtral": LOCAL | {"num_hidden_layers": 2},
}  # fmt: skip

_gpt2 = functools.partial(causal_model, transformers.GPT2LMHeadModel, **GPT2)
_llama = functools.partial(causal_model, transformers.LlamaForCausalLM, **GROUPED)
MODELS = {
    "gpt2": functools.partial(_gpt2, **NO_DROPOUT),
    "gpt2-dropout": _gpt2,
    "gpt2-50257": functools.partial(_gpt2, **NO_DROPOUT, vocab_size=50_257, n_embd=6),
    "llama": functools.partial(_llama, tie_word_embeddings=True, pad_token_id=40),
    "llama-eager": functools.partial(
        _llama, num_hidden_layers=2, attention_bias=True, mlp_bias=True, attn_implementation="eager"
    ),
    "mistral": functools.partial(
        causal_model, transformers.MistralForCausalLM, **EVEN, sliding_window=3
    ),
    "qwen2": functools.partial(causal_model, transformers.Qwen2ForCausalLM, **GROUPED),
    "qwen3": functools.partial(causal_model, transformers.Qwen3ForCausalLM, **GROUPED),
    "lora": _adapted,
    "oddities": Oddities,
    **{name: functools.partial(_mixture, name, **own) for name, own in MIXTURES.items()},
    # Rounding to bf16 cannot change its choices.
    "all-chosen": functools.partial(_mixture, "gpt_oss", **LOCAL, num_experts_per_tok=5),
    "lora-experts": _adapted_experts,
}


def make_model(name, seed=0):
    """Biases and norms are random too, so that a mistake with them shows."""
    torch.manual_seed(seed)
    model = MODELS[name]()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model


def recompute_layers(model, reentrant):
    """transformers is renaming this method."""
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": reentrant})


def make_batch(seed, rows=ROWS, tokens=TOKENS):
    """Rows have from no targets to all, so the shares of a batch weigh differently."""
    ids = torch.randint(tokens, (rows, LENGTH), generator=torch.Generator().manual_seed(seed))
    ignored = torch.arange(LENGTH) > (torch.arange(rows) - 2)[:, None]
    return {"input_ids": ids, "labels": ids.masked_fill(ignored, -100)}


def targets_in(batch):
    return (batch["labels"][:, 1:] != -100).sum()


@dataclass(frozen=True)
class Recipe:
    model: str
    passes: int = 1
    checkpointing: str | None = None
    precision: str = "fp32"
    offloaded: bool = False

    def __str__(self):
        usual = vars(Recipe(""))
        changed = [f"{key}={value}" for key, value in vars(self).items() if value != usual[key]]
        return "-".join([self.model, *changed[1:]])


def train(recipe, seed=0, parallelize=None, offload=None):
    """Two steps and an evaluation. Without `parallelize`, this is PyTorch alone."""
    model = make_model(recipe.model, seed).to(
        torch.bfloat16 if recipe.precision == "bf16" else torch.float32
    )
    if recipe.checkpointing:
        recompute_layers(model, reentrant=recipe.checkpointing == "reentrant")
    # A smaller eps would let rounding decide where a weight with almost no gradient moves.
    settings = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
    if recipe.offloaded and parallelize:
        optimizer = tiercel.torch.AdamW(
            model.parameters(), **settings, memory="1MiB", offload=[offload]
        )
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **settings)
    parallel = parallelize(model).parallel if parallelize else _Sequential(model)
    tokens = model.config.vocab_size if hasattr(model, "config") else TOKENS

    def loss_of(batch_seed):
        batch = parallel.share(make_batch(batch_seed, tokens=tokens))
        with torch.autocast("cpu", enabled=recipe.precision == "autocast"):
            return parallel.mean(model(**batch)["loss"], targets_in(batch))

    losses, norms = [], []
    for step in range(2):
        for index in range(recipe.passes):
            # The first pass is averaged at once, and those in the middle are not.
            with parallel.no_sync() if 0 < index < recipe.passes - 1 else contextlib.nullcontext():
                loss = loss_of(10 * step + index)
                (loss / recipe.passes).backward()
            losses.append(loss.item())
        norms.append(parallel.clip_grad_norm_(CLIP).item())
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        model.eval()
        losses.append(loss_of(99).item())
    return {"losses": losses, "norms": norms, "state": model.state_dict()}


class _Sequential:
    no_sync = contextlib.nullcontext

    def __init__(self, model):
        self.clip_grad_norm_ = functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()))

    def share(self, batch):
        return batch

    def mean(self, loss, _targets):
        return loss
