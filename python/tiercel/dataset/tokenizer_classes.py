"""The tokenizer classes of transformers 5.

Most keep only the vocabulary and the merges of tokenizer.json, and split text in their own way.
"""

import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenizers import Tokenizer

AS_IT_IS = ("PreTrainedTokenizerFast", "TokenizersBackend")
"""Two names of the class that follows the file. transformers 4 knows the first too."""
GPT2, QWEN2 = "GPT2Tokenizer", "Qwen2Tokenizer"
OF_MODEL_TYPE = {"gpt2": GPT2, "qwen2": QWEN2, "qwen3": QWEN2}
DEFAULT_TOKEN = "<|endoftext|>"
"""Both classes add it, for the named tokens that the settings leave open."""
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def imposed_class(config: dict[str, Any], tokenizer: "Tokenizer") -> str | None:
    """Beside a qwen2 model, AutoTokenizer ignores the class that the settings name."""
    is_of_bytes = _is_bpe(tokenizer) and "ByteLevel" in json.dumps(_state(tokenizer.pre_tokenizer))
    return QWEN2 if config.get("model_type") == "qwen2" and is_of_bytes else None


def rebuild_as(name: str, tokenizer: "Tokenizer") -> None:
    tokenizer.normalizer, tokenizer.pre_tokenizer = _splitting_of(name)
    tokenizer.model.ignore_merges = False


def is_left_alone_by(name: str, tokenizer: "Tokenizer") -> bool:
    """Whether that class is known to give the same ids."""
    if name not in (GPT2, QWEN2) or not _is_bpe(tokenizer):
        return False
    model = tokenizer.model
    own = tokenizer.normalizer, tokenizer.pre_tokenizer
    return (
        list(map(_state, own)) == list(map(_state, _splitting_of(name)))
        and not (model.ignore_merges or model.byte_fallback or model.unk_token)
        and not (model.continuing_subword_prefix or model.end_of_word_suffix)
        and DEFAULT_TOKEN in [t.content for t in tokenizer.get_added_tokens_decoder().values()]
    )


def _splitting_of(name: str) -> tuple[Any, Any]:
    from tokenizers import Regex, normalizers, pre_tokenizers

    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name == GPT2)
    if name == GPT2:
        return None, in_bytes
    words = pre_tokenizers.Split(Regex(QWEN2_WORDS), "isolated")
    return normalizers.NFC(), pre_tokenizers.Sequence([words, in_bytes])


def _is_bpe(tokenizer: "Tokenizer") -> bool:
    return type(tokenizer.model).__name__ == "BPE"


def _state(stage: Any) -> object:
    """Without what changes only the offsets."""
    text = "null" if stage is None else stage.__getstate__()
    return json.loads(text, object_hook=lambda state: state | {"trim_offsets": None})
