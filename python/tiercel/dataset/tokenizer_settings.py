"""What the files beside tokenizer.json add to it, read as transformers reads them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tiercel.dataset.settings import read_settings

CONFIG_NAME = "tokenizer_config.json"
BOUNDS = ("bos_token", "eos_token")
USUAL_NAMES = (*BOUNDS, "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
"""In the order in which those that are new get their ids."""
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerSettings:
    named: dict[str, dict[str, Any] | None]
    """Such as eos_token. None says that there is no such token."""
    added: list[dict[str, Any]]
    """In the order of their ids."""
    special: list[dict[str, Any]]
    """Those without a name."""

    @classmethod
    def of(cls, folder: Path) -> Self:
        """A token is the keywords of an AddedToken."""
        config = read_settings(folder / CONFIG_NAME)
        listed = config.get("added_tokens_decoder")
        older = read_settings(folder / "special_tokens_map.json")
        settings = config | older
        # That list marks a newer layout. Of the older files, only a missing start or end counts.
        if isinstance(listed, dict):
            settings = {name: older[name] for name in BOUNDS if name in older} | config
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
        if isinstance(extra, dict):
            settings |= extra
        named = {
            name: _token(settings[name])
            for name in (*USUAL_NAMES, *settings)
            if name.endswith("_token") and name in settings
            if settings[name] is None or _token(settings[name])
        }
        special = list(filter(None, map(_token, extra if isinstance(extra, list) else [])))
        if not isinstance(listed, dict):
            marked = {token["content"] for token in [*named.values(), *special] if token}
            listed = {
                str(index): {"content": text, "special": text in marked}
                for text, index in read_settings(folder / "added_tokens.json").items()
            }
        by_id = {int(index): _token(token) for index, token in listed.items() if index.isdecimal()}
        return cls(named, [token for _, token in sorted(by_id.items()) if token], special)


def _token(value: object) -> dict[str, Any] | None:
    if isinstance(value, str):
        value = {"content": value, "special": True}
    if not isinstance(value, dict) or not isinstance(value.get("content"), str):
        return None
    flags = {flag: value[flag] for flag in TOKEN_FLAGS if isinstance(value.get(flag), bool)}
    is_text = value["content"] and not any("\ud800" <= c <= "\udfff" for c in value["content"])
    return {"content": value["content"], **flags} if is_text else None
