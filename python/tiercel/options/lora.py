"""Low-rank adapters."""

from dataclasses import dataclass
from typing import Any

from tiercel.options.base import OptionSet, option
from tiercel.options.values import real_number, whole_number

LORA = "LoRA"


def module_names(value: Any) -> list[str]:
    """A list, or text with commas or spaces between the names."""
    items = value if isinstance(value, list | tuple | set) else [value]
    if all(isinstance(item, str) and item.isascii() for item in items) and (
        names := " ".join(items).replace(",", " ").split()
    ):
        return list(dict.fromkeys(names))
    raise ValueError("names of modules, such as q_proj,v_proj")


@dataclass(frozen=True, kw_only=True)
class LoraOptions(OptionSet):
    lora: int | None = option(
        LORA, whole_number, "RANK", "freeze the model, and train an adapter for peft (off)"
    )
    lora_alpha: float | None = option(
        LORA, real_number, "ALPHA", "the adapter is scaled by ALPHA / RANK (twice the rank)"
    )
    lora_targets: list[str] | None = option(
        LORA, module_names, "NAME,...", "modules such as q_proj,v_proj ({default})", repeats=True
    )
