"""A tiny multimodal model of each type, as `transformers` saves it."""

import torch
import transformers

from reference import LOADING, VOCABULARY, write_config

_TEXT = {
    "vocab_size": VOCABULARY,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 3,
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
}
_GEMMA = _TEXT | {
    "head_dim": 8,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 1.5,
}
_GEMMA4 = _GEMMA | {"global_head_dim": 16, "use_bidirectional_attention": "vision"}
# The records have these ids, often.
_PLACEHOLDERS = {"image_token_id": 0, "video_token_id": 4, "audio_token_id": 5}
_TOWER = {"hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "patch_size": 2, "image_size": 4}
_QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 6, "num_heads": 2}
_QWEN_TOWER |= {"patch_size": 2, "out_hidden_size": 24}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
_SECTIONS = {"mrope_section": [2, 1, 1]}
_INTERLEAVED = _SECTIONS | {"rope_type": "default", "mrope_interleaved": True}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_HYBRID = _TEXT | {
    "head_dim": 32,
    "rope_parameters": _INTERLEAVED,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 7,
}

WRAPPED = {
    "gemma3": {
        "model_type": "gemma3",
        "text_config": _GEMMA,
        "vision_config": _TOWER,
        "mm_tokens_per_image": 1,
    },
    "gemma4": _PLACEHOLDERS
    | {
        "model_type": "gemma4",
        "text_config": _GEMMA4
        | {"hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": VOCABULARY},
        "vision_config": _TOWER
        | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4},
        "audio_config": _TOWER | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8},
    },
    "gemma4_unified": _PLACEHOLDERS
    | {
        "model_type": "gemma4_unified",
        "tie_word_embeddings": False,
        "text_config": _GEMMA4,
        "vision_config": {
            "patch_size": 2,
            "mm_embed_dim": 8,
            "mm_posemb_size": 4,
            "output_proj_dims": 8,
        },
        "audio_config": {"audio_embed_dim": 8},
    },
    "mistral3": {
        "model_type": "mistral3",
        "tie_word_embeddings": False,
        "text_config": _TEXT,
        "vision_config": _TOWER,
    },
    "ministral3": {
        "model_type": "mistral3",
        "text_config": _TEXT
        | {
            "model_type": "ministral3",
            "head_dim": 8,
            "rope_parameters": _YARN | {"rope_theta": 90.0, "llama_4_scaling_beta": 0.3},
        },
        "vision_config": _TOWER,
    },
    "qwen2_5_vl": {
        "model_type": "qwen2_5_vl",
        "text_config": _TEXT
        | {"tie_word_embeddings": True, "rope_parameters": _SECTIONS | {"rope_type": "default"}},
        "vision_config": _QWEN_TOWER,
    },
    "qwen2_5_vl-flat": _TEXT
    | {
        "model_type": "qwen2_5_vl",
        "rope_scaling": _SECTIONS | {"type": "mrope"},
        "vision_config": _QWEN_TOWER,
    },
    "qwen3_5": {"model_type": "qwen3_5", "text_config": _HYBRID, "vision_config": _QWEN3_TOWER},
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe",
        "text_config": _HYBRID
        | {"num_experts": 5, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 7, "shared_expert_intermediate_size": 9},
        "vision_config": _QWEN3_TOWER,
    },
    "qwen3_vl": {
        "model_type": "qwen3_vl",
        "tie_word_embeddings": True,
        "text_config": _TEXT | {"head_dim": 8, "rope_scaling": _INTERLEAVED},
        "vision_config": _QWEN3_TOWER,
    },
}
OTHER_FILES = {
    "preprocessor_config.json": '{"size": 4}',
    "video_preprocessor_config.json": '{"fps": 2}',
    "chat_template.json": '{"chat_template": "{{ messages }}"}',
}
LEFT_BEHIND = ("modeling_mine.py", "consolidated.pth")


def make_wrapped(folder, settings, **save_options):
    """With weights small enough that Gemma 4 and the delta rule do not magnify rounding."""
    config = transformers.AutoConfig.from_pretrained(write_config(folder, settings))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.data.normal_(0, 0.04)
        else:
            weight.data.add_(torch.randn_like(weight), alpha=0.2)
            weight.data.mul_(0.2 if "q_norm" in name else 1)
    model.save_pretrained(folder, **save_options)
    for name, text in (OTHER_FILES | dict.fromkeys(LEFT_BEHIND, "")).items():
        (folder / name).write_text(text)
    return write_config(folder, settings)


def load_wrapped(folder):
    """Insists that no tensor is missing or left over."""
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, output_loading_info=True, **LOADING
    )
    assert not any(report.values()), report
    return model.eval()
