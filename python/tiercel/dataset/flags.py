"""The marks by which a record says what is not to be learned."""

from typing import Any

from tiercel.dataset.cells import has_value
from tiercel.dataset.columns import INVERTED
from tiercel.dataset.records import Unsupported

WEIGHTS = ("weight", "loss_weight", "loss_scale")
SWITCHES = ("loss", "train", "training", "trainable", "learn", "loss_mask", "step_loss_mask")
BY_CHARACTER = ("train_detail", "training_detail")
FLAGS = frozenset((*WEIGHTS, *SWITCHES, *INVERTED, *BY_CHARACTER))
WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}
VERDICTS = {
    **dict.fromkeys(("true", "1", "1.0", "good", "desirable", "chosen"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "bad", "undesirable", "rejected"), False),
}


def switch_of(value: Any) -> bool | None:
    """None if the value is neither on nor off."""
    try:
        number = WORDS.get(str(value).strip().lower())
        return {0.0: False, 1.0: True}.get(float(value if number is None else number))
    except (TypeError, ValueError, OverflowError):
        return None


def verdict_of(label: Any) -> bool | None:
    """Whether a label says that an answer is good, as for KTO. None if it is another label."""
    return VERDICTS.get(str(label).strip().lower())


def take_flags(holder: dict[str, Any], where: str) -> dict[str, bool]:
    """Removes the flags of a message or a part of one. By name, whether each asks to learn it."""
    if switch_of(holder.get("mask")) is not None:
        raise Unsupported(
            f"{where} has a mask, which some trainers read as learned and others as left out. "
            "Rename it to weight if 1 means learned, or else to masked."
        )
    found = {}
    for name in [key for key in holder if key in FLAGS]:
        if not has_value(value := holder.pop(name)):
            continue
        if (is_on := switch_of(value)) is None:
            raise Unsupported(
                f"{where} has {name} {str(value)[:40]}, and a message is learned either in full or "
                "not at all. Make it 0 or 1, or remove it."
            )
        found[name] = is_on != (name in INVERTED)
    return found
