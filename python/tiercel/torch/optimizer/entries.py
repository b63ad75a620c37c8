"""Keeps the entries of `optimizer.state` and the engine in agreement.

An entry is a dict as in PyTorch, and anyone may put tensors of their own in it, or replace it:
`ZeroRedundancyOptimizer` loads that way. Before it uses the state, the optimizer takes those in.
"""

from collections import OrderedDict
from typing import Any

import torch

from tiercel.torch.optimizer import checks, loading, tensors
from tiercel.torch.optimizer.checks import OptimizerMisuse
from tiercel.torch.optimizer.storage import FINGERPRINTS, SCALES, Form, Storage
from tiercel.torch.optimizer.stored_tensor import Part, StoredTensor
from tiercel.torch.parallel.split_tensor import SplitTensor

STATE_KEYS = frozenset(("step", *loading.PART_KEYS))


class Entry(dict[str, Any]):
    def __setitem__(self, key: str, value: Any) -> None:
        held = self.get(key)
        is_moved = (
            _whole_part(held) is not None
            and isinstance(value, torch.Tensor)
            and value.device != self[key].device
            and value.shape == self[key].shape
        )
        if is_moved:
            # Lightning moves every tensor to the CPU when it ends, and they would not all fit.
            self[key].copy_(value.detach())
        else:
            super().__setitem__(key, value)

    def __reduce__(self) -> Any:
        """As a class that `torch.load` accepts without Tiercel."""
        return OrderedDict(self).__reduce__()


def has_state(entry: dict[str, Any] | None) -> bool:
    """It may hold only keys of the user's."""
    return entry is not None and not STATE_KEYS.isdisjoint(entry)


def show_stored(entry: dict[str, Any], parameter: torch.Tensor, storage: Storage) -> None:
    """Gives the entry the tensors that stand for the engine's state, and no others."""
    slot = storage.slots[parameter]
    keys = slot.form.shown_parts()
    for key in loading.PART_KEYS:
        if key not in keys:
            entry.pop(key, None)
        elif not _is_stored(entry.get(key), parameter, key, storage):
            part = Part(storage, parameter, slot, key, slot.assignments[key])
            stored = StoredTensor.of(part, tensors.local(parameter).device)
            entry.update({key: stored if key == SCALES else tensors.placed_like(parameter, stored)})


def take_assigned(
    entry: dict[str, Any], parameter: torch.Tensor, name: str, storage: Storage
) -> None:
    """Copies to the engine whatever was put in the place of its own tensors."""
    slot = storage.slots.get(parameter)
    given = [key for key in loading.PART_KEYS if key in entry]
    kept = {key for key in given if _is_stored(entry[key], parameter, key, storage)}
    if slot is not None and len(kept) == len(given) == len(slot.form.shown_parts()):
        return

    checks.check_dtype(parameter, name)
    form = Form.of(parameter, storage.moments, name)
    try:
        parts = loading.parts_of(entry, parameter, form, name)
    except OptimizerMisuse as error:
        raise OptimizerMisuse(
            f"`optimizer.state` was changed, and cannot be used: {error}"
        ) from None
    if slot is None or slot.form != form:
        kept = set()
    if "remainder" in kept:
        kept.add(FINGERPRINTS)
    assigned = loading.at_hand({key: values for key, values in parts.items() if key not in kept})
    if not kept:
        storage.make_slots({parameter: form})
    slot = storage.slots[parameter]
    storage.write(slot, assigned)
    slot.assignments.update(assigned.keys())
    show_stored(entry, parameter, storage)


def _whole_part(value: object) -> Part | None:
    local = getattr(value, "_local_tensor", value)  # A DTensor's.
    if isinstance(value, SplitTensor) and value.is_matrix:
        local = value.part
    return local.part if isinstance(local, StoredTensor) and local.is_whole else None


def _is_stored(value: object, parameter: torch.Tensor, key: str, storage: Storage) -> bool:
    part = _whole_part(value)
    return (
        part is not None
        and part.slot is storage.slots.get(parameter)
        and part.key == key
        and part.is_current
    )
