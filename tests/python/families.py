"""A tiny model of each family that has more than a Llama's parts, with every setting switched on.

Their heads and widths are odd in number, so that two ranks never get equal shares.
"""

from dataclasses import dataclass
from functools import partial

import torch
import transformers
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from reference import (
    FAMILIES,
    OPTIONS,
    PADDING_TOKEN,
    VOCABULARY,
    Case,
    make_records,
    mean_loss,
    write_config,
    write_records,
)
from wordy import add_words

_SIZES = {
    "vocab_size": VOCABULARY,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 3,
    "hidden_size": 45,
    "head_dim": 6,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "attention_bias": True,
    "rms_norm_eps": 1e-3,
}
SLIDING, FULL = "sliding_attention", "full_attention"
_WINDOWS = {"sliding_window": 7, "layer_types": [SLIDING, FULL]}
_GEMMA = _SIZES | _WINDOWS | {"head_dim": 10, "final_logit_softcapping": 2.5}
_GEMMA4 = _GEMMA | {
    "global_head_dim": 16,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 300.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 90.0},
    },
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def _sizes_without(*keys):
    return {key: value for key, value in _SIZES.items() if key not in keys}


_NEOX = _sizes_without("num_key_value_heads", "head_dim", "rms_norm_eps") | {
    "layer_norm_eps": 1e-3,
    "model_type": "gpt_neox",
    "rotary_pct": 0.8,
    "rotary_emb_base": 70,
}
MINISTRAL3 = dict(
    FAMILIES["llama"],
    model_type="ministral3",
    head_dim=16,
    sliding_window=19,
    max_position_embeddings=4096,
    rope_parameters={
        "rope_type": "yarn",
        "rope_theta": 50.0,
        "factor": 6.0,
        "original_max_position_embeddings": 11,
        "beta_fast": 1.2,
        "beta_slow": 0.2,
        "mscale": 1.4,
        "mscale_all_dim": 0.6,
        "llama_4_scaling_beta": 0.3,
    },
)
# Four of a head's six columns turn, and documents of over 23 tokens are long.
PHI3 = dict(
    FAMILIES["llama"],
    model_type="phi3",
    pad_token_id=PADDING_TOKEN,
    sliding_window=19,
    partial_rotary_factor=0.7,
    original_max_position_embeddings=23,
    rope_theta=30.0,
    rope_scaling={"type": "longrope", "short_factor": [1.1, 1.7], "long_factor": [2.9, 6.0]},
)

_HYBRID = _SIZES | {
    "layer_types": ["linear_attention", FULL],
    "head_dim": 24,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [1, 1, 1]},
    "linear_num_key_heads": 5,
    "linear_num_value_heads": 10,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 11,
}

DENSE = {
    "qwen3_5": dict(
        _HYBRID,
        model_type="qwen3_5_text",
        layer_types=["linear_attention", FULL, "linear_attention"],
        num_hidden_layers=3,
        tie_word_embeddings=True,
    ),
    # Two layers take the first one's keys, and one takes the second's.
    "gemma4": dict(
        _GEMMA4,
        model_type="gemma4_text",
        layer_types=[SLIDING, FULL, SLIDING, SLIDING, FULL],
        num_hidden_layers=5,
        num_kv_shared_layers=3,
        use_double_wide_mlp=True,
        intermediate_size=47,
        hidden_size_per_layer_input=13,
        vocab_size_per_layer_input=VOCABULARY,
    ),
    "gemma4_unified": dict(
        _GEMMA4,
        model_type="gemma4_unified_text",
        layer_types=[SLIDING, FULL, FULL],
        num_hidden_layers=3,
        num_kv_shared_layers=1,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        tie_word_embeddings=False,
    ),
    "gemma3": dict(
        _GEMMA,
        model_type="gemma3_text",
        query_pre_attn_scalar=150,
        rope_theta=900.0,
        rope_local_base_freq=40.0,
        rope_scaling={"rope_type": "linear", "factor": 3.0},
    ),
    "gemma2": dict(
        _GEMMA, model_type="gemma2", query_pre_attn_scalar=23, attn_logit_softcapping=1.5
    ),
    "lfm2": dict(
        _sizes_without("attention_bias", "rms_norm_eps"),
        norm_eps=1e-3,
        model_type="lfm2",
        num_hidden_layers=3,
        full_attn_idxs=[1],
        conv_bias=True,
        conv_L_cache=5,
        block_ff_dim=131,
        block_ffn_dim_multiplier=1.1,
        block_multiple_of=7,
    ),
    "ministral3": MINISTRAL3 | {"hidden_size": 45},
    "phi3": PHI3 | {"hidden_size": 45, "head_dim": 6, "partial_rotary_factor": 0.8},
    "olmo2": dict(_SIZES, model_type="olmo2"),
    "olmo3": dict(_SIZES | _WINDOWS, model_type="olmo3", rope_scaling=_YARN, rope_theta=80.0),
    "gpt_neox": _NEOX,
    "gpt_neox-in-turn": dict(
        _NEOX, use_parallel_residual=False, attention_bias=False, tie_word_embeddings=True
    ),
}

_NARROW = {"num_experts_per_tok": 2, "intermediate_size": 23}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 19}
_GROUPED = {
    "n_routed_experts": 15,
    "n_group": 5,
    "topk_group": 2,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 11,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
_LATENT = _sizes_without("head_dim") | {
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "kv_lora_rank": 13,
    "qk_nope_head_dim": 7,
    "qk_rope_head_dim": 6,
}
MIXTURES = {
    "granitemoe": FAMILIES["granite"]
    | _SIZES
    | _NARROW
    | {"model_type": "granitemoe", "num_local_experts": 5, "tie_word_embeddings": True},
    "mixtral": _sizes_without("attention_bias")
    | _NARROW
    | {"model_type": "mixtral", "num_local_experts": 5, "sliding_window": 7},
    # Only the second layer has experts, and their weights do not sum to 1.
    "qwen3_moe": dict(
        _SIZES | _EXPERTS,
        model_type="qwen3_moe",
        decoder_sparse_step=2,
        use_sliding_window=True,
        sliding_window=9,
    ),
    "qwen3_5_moe": dict(
        _HYBRID | _EXPERTS, model_type="qwen3_5_moe_text", shared_expert_intermediate_size=29
    ),
    "qwen3_next": dict(
        _HYBRID | _EXPERTS,
        model_type="qwen3_next",
        rope_parameters={"rope_type": "default", "rope_theta": 50.0},
        shared_expert_intermediate_size=13,
        mlp_only_layers=[0],
    ),
    "gpt_oss": dict(
        _SIZES | _WINDOWS | _NARROW,
        model_type="gpt_oss",
        num_local_experts=5,
        swiglu_limit=1.1,
        swiglu_alpha=1.3,
        rope_parameters=_YARN | {"rope_theta": 80.0, "truncate": False},
    ),
    "gemma4-experts": dict(
        _GEMMA4,
        model_type="gemma4_text",
        enable_moe_block=True,
        num_experts=7,
        top_k_experts=3,
        moe_intermediate_size=19,
        intermediate_size=47,
        hidden_size_per_layer_input=13,
        vocab_size_per_layer_input=VOCABULARY,
    ),
    "glm4_moe": dict(
        _SIZES | _GROUPED,
        model_type="glm4_moe",
        n_routed_experts=6,
        n_group=3,
        num_experts_per_tok=3,
        norm_topk_prob=False,
        use_qk_norm=True,
        head_dim=12,
    ),
    "glm4_moe_lite": dict(
        _LATENT | _GROUPED,
        model_type="glm4_moe_lite",
        n_routed_experts=5,
        n_group=1,
        topk_group=1,
        mlp_layer_types=["sparse", "dense"],
        q_lora_rank=None,
        v_head_dim=17,
        rope_interleave=False,
    ),
    "deepseek_v3": dict(
        _LATENT | _GROUPED,
        model_type="deepseek_v3",
        q_lora_rank=17,
        v_head_dim=9,
        rope_theta=80.0,
        rope_scaling=_YARN | {"mscale": 1.4, "mscale_all_dim": 0.6},
    ),
}
SETTINGS = DENSE | MIXTURES

# Delta rules and unscaled scores magnify rounding. With larger weights or steps than these,
# `transformers` no longer agrees with itself after a nudge of 1e-7.
CALM = OPTIONS | {"lr": 2e-4, "clip": 0.2}
CALM_DEVIATION = 0.04
CALM_QUERY_NORM = 0.2


def routers_of(model):
    """By name, the modules whose result is a router's logits, or starts with them."""
    endings = (".gate", ".router.proj" if "gemma4" in model.config.model_type else ".router")
    return {name: module for name, module in model.named_modules() if name.endswith(endings)}


def make_model(folder, settings):
    """Saves seeded weights, in which every vector and scale is well off its initial value."""
    config = transformers.AutoConfig.from_pretrained(write_config(folder, settings))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    unscaled = config.model_type.startswith("gemma4")
    is_calm = unscaled or "linear_num_key_heads" in config.to_dict()
    routers = {f"{name}.weight" for name in routers_of(model)}
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):
            weight.uniform_(-4, 1)  # Some heads remember a whole row, and some a token or two.
        elif weight.dim() == 1:
            weight.add_(torch.randn_like(weight), alpha=0.2)
            weight.mul_(CALM_QUERY_NORM if unscaled and "q_norm" in name else 1)
        elif name in routers:
            weight.normal_(0, 1.5 if unscaled else 0.2)  # Spreads the logits, against near ties.
        elif "conv" in name and weight.dim() == 3:
            weight.normal_(0, 0.5)
        else:
            weight.normal_(0, CALM_DEVIATION if is_calm else config.hidden_size**-0.5)
    model.save_pretrained(folder)
    return add_words(write_config(folder, settings))


def padded_loss(model, documents, router_loss=0):
    """`mean_loss` in one call, and the load-balancing loss of all those tokens at this weight."""
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, documents)), True, -100)
    logits = []

    def record(_module, _inputs, result):
        logits.append(result[0] if isinstance(result, tuple) else result)

    hooks = [router.register_forward_hook(record) for router in routers_of(model).values()]
    loss = model(ids.clamp(min=0), labels=ids, use_cache=False).loss
    for hook in hooks:
        hook.remove()
    if not router_loss:
        return loss
    chosen = getattr(model.config, "top_k_experts", None) or model.config.num_experts_per_tok
    balance = load_balancing_loss_func(tuple(logits), logits[0].shape[1], chosen, ids >= 0)
    return loss + router_loss * balance


@dataclass
class FamilyCase(Case):
    """With records that fill their rows alone or together, one batch after the other.

    The rows of a mixture end in padding, which must not count in the load-balancing loss.
    """

    @classmethod
    def make(cls, folder, family, **settings):
        rows = [[37], [20, 2, 15], [9, 28], [3, 2, 29, 3]]
        if family in MIXTURES:
            rows = [[37], [20, 2, 13], [9, 21], [8, 2, 24, 3]]
        records = make_records([length for row in rows for length in row] * OPTIONS["steps"])
        model = make_model(folder / "model", SETTINGS[family] | settings)
        return cls(model, write_records(folder / "data.jsonl", records), records)

    def reference(self, model=None, router_loss=0, **changes):
        """PyTorch's run with CALM, in which no record sees another."""
        # In one batch, the longest record would choose the rotation of all.
        by_length = "longrope" in (self.model / "config.json").read_text()
        loss_of = mean_loss if by_length else partial(padded_loss, router_loss=router_loss)
        return super().reference(model, loss_of, **CALM | {"batch_size": 10} | changes)
