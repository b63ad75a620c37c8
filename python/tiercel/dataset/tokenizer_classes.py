"""The tokenizer classes of transformers 5.

Most keep only the vocabulary and the merges of tokenizer.json, and split text in their own way.
"""

import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenizers import Tokenizer

AS_IT_IS = ("PreTrainedTokenizerFast", "TokenizersBackend")
"""Two names of the class that follows the file. transformers 4 knows the first too."""
GEMMA, GPT2, GPT_NEOX = "GemmaTokenizer", "GPT2Tokenizer", "GPTNeoXTokenizer"
QWEN2, QWEN3_5 = "Qwen2Tokenizer", "Qwen3_5Tokenizer"
IMPOSED = {"qwen2": QWEN2, "qwen3_5": QWEN3_5, "qwen3_5_moe": QWEN3_5, "qwen3_5_moe_text": QWEN3_5}
"""Beside these types of model, AutoTokenizer ignores the class that the settings name."""
OF_MODEL_TYPE = IMPOSED | {
    "gemma2": GEMMA,
    "gemma3": GEMMA,
    "gemma3_text": GEMMA,
    "gpt2": GPT2,
    "gpt_neox": GPT_NEOX,
    "qwen2_5_vl": QWEN2,
    "qwen3": QWEN2,
    "qwen3_5_text": QWEN3_5,
    "qwen3_moe": QWEN2,
    "qwen3_next": QWEN2,
    "qwen3_vl": QWEN2,
}
DEFAULT_TOKEN = "<|endoftext|>"
DEFAULT_TOKENS = {
    GEMMA: {"<unk>", "<bos>", "<eos>", "<pad>", "<mask>"},
    GPT2: {DEFAULT_TOKEN},
    GPT_NEOX: {DEFAULT_TOKEN, "<|padding|>"},
    QWEN2: {DEFAULT_TOKEN},
    QWEN3_5: {DEFAULT_TOKEN},
}
"""What each class adds, for the named tokens that the settings leave open."""
QWEN_WORDS = {
    QWEN2: (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
    QWEN3_5: (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
        r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
}


def imposed_class(config: dict[str, Any], tokenizer: "Tokenizer") -> str | None:
    is_of_bytes = _is_bpe(tokenizer) and "ByteLevel" in json.dumps(_state(tokenizer.pre_tokenizer))
    return IMPOSED.get(str(config.get("model_type"))) if is_of_bytes else None


def rebuild_as(name: str, tokenizer: "Tokenizer") -> None:
    tokenizer.normalizer, tokenizer.pre_tokenizer = _splitting_of(name)
    tokenizer.model.ignore_merges = False


def is_left_alone_by(name: str, tokenizer: "Tokenizer") -> bool:
    """Whether that class is known to give the same ids."""
    if name not in DEFAULT_TOKENS or not _is_bpe(tokenizer):
        return False
    model = tokenizer.model
    normalizer, splitter = map(_state, _splitting_of(name))
    if name == GEMMA:
        splitters = [splitter, None]  # No space is left to split at.
        spells_alike = model.byte_fallback and model.fuse_unk and model.unk_token == "<unk>"
    else:
        splitters = [splitter]
        spells_alike = not (model.byte_fallback or model.unk_token)
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    return (
        _state(tokenizer.normalizer) == normalizer
        and _state(tokenizer.pre_tokenizer) in splitters
        and spells_alike
        and not (model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix)
        and DEFAULT_TOKENS[name] <= added
    )


def _splitting_of(name: str) -> tuple[Any, Any]:
    from tokenizers import Regex, normalizers, pre_tokenizers

    if name == GEMMA:
        return normalizers.Replace(" ", "▁"), pre_tokenizers.Split(" ", "merged_with_previous")
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name not in QWEN_WORDS)
    if name not in QWEN_WORDS:
        return None if name == GPT2 else normalizers.NFC(), in_bytes
    words = pre_tokenizers.Split(Regex(QWEN_WORDS[name]), "isolated")
    return normalizers.NFC(), pre_tokenizers.Sequence([words, in_bytes])


def _is_bpe(tokenizer: "Tokenizer") -> bool:
    return type(tokenizer.model).__name__ == "BPE"


def _state(stage: Any) -> object:
    """Without what changes only the offsets."""
    text = "null" if stage is None else stage.__getstate__()
    return json.loads(text, object_hook=lambda state: state | {"trim_offsets": None})
