"""What the models in families.py leave out of latent attention."""

import pytest

import tiercel
from adapters import load_adapter, make_adapter
from families import make_model
from reference import VOCABULARY, load_model, make_records
from wordy import greedy, words

# Nothing is padded, as in GLM-4.7-Flash, and the tiles of `kv_b_proj` end within heads.
EQUAL_WIDTHS = {
    "model_type": "deepseek_v3",
    "vocab_size": VOCABULARY,
    "hidden_size": 26,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 11,
    "kv_lora_rank": 37,
    "qk_nope_head_dim": 9,
    "qk_rope_head_dim": 4,
    "v_head_dim": 13,
}


@pytest.mark.parametrize("targets", [["kv_b_proj"], ["q_a_proj", "kv_a_proj_with_mqa"]])
def test_the_cache_of_latents_follows_an_adapter(tmp_path, targets):
    model = make_model(tmp_path / "model", EQUAL_WIDTHS)
    adapter = make_adapter(tmp_path / "lora", model, target_modules=targets, lora_alpha=20)
    (prompt,) = make_records([9])
    expected = greedy(load_adapter(adapter), prompt, 24)
    assert expected != greedy(load_model(model), prompt, 24)
    result = tiercel.generate(adapter, words(prompt), max_tokens=24, precision="fp32")
    assert result.token_ids == expected
