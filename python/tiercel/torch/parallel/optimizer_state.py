"""Before an optimizer's first step with a state, makes sure that the state is this rank's."""

import functools

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tiercel.errors import UserError
from tiercel.torch.parallel.split_tensor import SplitTensor

# Adafactor's sums over rows and columns. Any other matrix has a value for each weight.
_FACTORS = ("row_var", "col_var")
_REMEDY = "Have each rank save and load its own file, and give parallelize the grid that saved it."


@functools.cache
def watch_optimizers() -> None:
    """PyTorch has no hook for every optimizer's loading, but has one for their steps."""
    register_optimizer_step_pre_hook(_place_state)


def _place_state(optimizer: torch.optim.Optimizer, *_: object) -> None:
    # Loading replaces `state`. Tiercel's own optimizer checks what it loads by itself.
    seen = vars(optimizer).get("_placed_state")
    if seen is optimizer.state or getattr(optimizer, "places_own_state", False):
        return
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    if not (split := [each for each in parameters if isinstance(each, SplitTensor)]):
        return
    is_pytorchs = type(optimizer).__module__.startswith("torch.optim")
    placed, unlabelled = [], []
    for parameter in split:
        entry = optimizer.state.get(parameter, {})
        for key, value in entry.items():
            if not isinstance(value, torch.Tensor) or value.dim() != parameter.dim():
                continue
            if isinstance(value, SplitTensor) or value.shape == parameter.shape:
                placed.append((entry, key, parameter.placed_alike(value)))
            elif key in _FACTORS:
                continue
            elif value.shape == parameter.part.shape:
                unlabelled.append(value)
                placed.append((entry, key, parameter.like(value.contiguous())))
            elif is_pytorchs:
                raise UserError(
                    f"The optimizer's `{key}` of {parameter.placement.weight} has the shape "
                    f"{tuple(value.shape)}, which is neither whole nor this rank's part. {_REMEDY}"
                )
    _refuse_one_file_for_all(split[0], unlabelled)
    for entry, key, value in placed:
        entry[key] = value
    optimizer._placed_state = optimizer.state


def _refuse_one_file_for_all(parameter: SplitTensor, unlabelled: list[torch.Tensor]) -> None:
    """Earlier versions saved plain parts, which do not say whose they are. No two are equal."""
    grid = parameter.placement.live_grid()
    grid.meeting.hold("take an optimizer's first step")
    own = sum(float(each.abs().sum(dtype=torch.float64)) for each in unlabelled)
    sums = grid.from_all_parts(torch.tensor([own], dtype=torch.float64, device="cpu"))
    if len(sums[sums > 0].unique()) < len(sums[sums > 0]):
        raise UserError(f"Ranks with different parts loaded one optimizer state. {_REMEDY}")
