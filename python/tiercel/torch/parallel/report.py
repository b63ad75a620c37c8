"""Tells how much of a model is split, and why the rest is not."""

from collections import defaultdict

from torch import nn

from tiercel.torch.parallel.split_tensor import SplitTensor
from tiercel.torch.parallel.survey import EXCLUDED


def split_fraction(model: nn.Module) -> float:
    split = sum(each.numel() for each in model.parameters() if isinstance(each, SplitTensor))
    return split / _size(model)


def warning_for(model: nn.Module, left_alone: dict[str, str]) -> str | None:
    """None if every matrix that stays whole does so at the user's wish."""
    by_reason = defaultdict(list)
    for name, reason in left_alone.items():
        by_reason[reason].append(name)
    if by_reason.keys() <= {EXCLUDED}:
        return None
    split = split_fraction(model)
    lines = [f"parallelize keeps {1 - split:.1%} of the parameters whole, and splits {split:.1%}."]
    for reason, (first, *others) in by_reason.items():
        modules = map(model.get_submodule, (first, *others))
        held = {each for module in modules for each in module.parameters(recurse=False)}
        fraction = sum(each.numel() for each in held if not isinstance(each, SplitTensor)) / _size(
            model
        )
        more = f" and {len(others)} like it" if others else ""
        lines.append(f"  {first or 'the model'}{more} ({fraction:.1%}): {reason}.")
    return "\n".join(lines)


def _size(model: nn.Module) -> int:
    return max(1, sum(each.numel() for each in model.parameters()))
