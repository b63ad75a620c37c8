"""A state dict in the layout of `torch.optim.AdamW`, with an entry of ours that checks it."""

import math
from typing import Any, NoReturn

import torch

from tiercel import _engine
from tiercel.torch.optimizer import other_optimizers, spill, tensors
from tiercel.torch.optimizer.checks import OptimizerFailure, OptimizerMisuse
from tiercel.torch.optimizer.storage import FINGERPRINTS, SCALES, Storage
from tiercel.torch.optimizer.stored_tensor import StoredTensor
from tiercel.torch.parallel.split_tensor import SplitTensor

StateDict = dict[str, Any]

OWN_KEY = "tiercel"
FINGERPRINTS_KEY = "tiercel_fingerprints"
VERSION = 1
# The same bits, in a dtype that collectives take. They refuse int16.
SHARDED_REMAINDER_DTYPE = torch.float16


class _ScalesOfPart(spill.SpilledTensor):
    """`torch.distributed.checkpoint` would take them for the same on all ranks, and keep one's."""

    def __create_write_items__(self, *_: object) -> NoReturn:
        raise OptimizerMisuse(
            "torch.distributed.checkpoint cannot save the int8 moments of a split weight. Have "
            'each rank `torch.save` its own state dict, or give `moments="bf16"`.'
        )


def checksum(tensor: torch.Tensor) -> int:
    values = tensors.local(tensor)
    if isinstance(values, StoredTensor):
        values = values.clone()
    found = _engine.tensor_checksum(tensors.capsule(values.cpu().contiguous()))
    spill.done_reading(values)
    return found


def step_count(step: float) -> torch.Tensor:
    return torch.tensor(step, dtype=torch.float32, device="cpu")


def shard_name(parameters: list[torch.Tensor]) -> str:
    """Checksums are of a rank's shards, so they say nothing to another rank."""
    if not any(map(tensors.is_sharded, parameters)):
        return ""
    return f"rank {torch.distributed.get_rank()} of {torch.distributed.get_world_size()}"


def part_names(parameters: list[torch.Tensor]) -> tuple[str, ...]:
    """Which part of its matrix `parallelize` left in each, or "" for any other parameter."""
    return tuple(p.placement.name if isinstance(p, SplitTensor) else "" for p in parameters)


def add_moments(saved: StateDict, parameters: list[torch.Tensor], storage: Storage) -> None:
    """Completes the base class's state dict, which holds the step counts."""
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    numbered = dict(zip(numbers, parameters, strict=True))
    state = {number: dict(entry) for number, entry in saved["state"].items() if entry}
    stepped = {
        number: numbered[number]
        for number, entry in state.items()
        if "step" in entry and numbered.get(number) in storage.slots
    }
    checksums, fingerprints = {}, {}
    for number, parts in zip(stepped, _copy_out(list(stepped.values()), storage), strict=True):
        if FINGERPRINTS in parts:
            fingerprints[number] = parts.pop(FINGERPRINTS)
        state[number] |= parts | {"step": step_count(float(state[number]["step"]))}
        checksums[number] = {key: checksum(state[number][key]) for key in ("step", *parts)}
    saved["state"] = state
    saved[OWN_KEY] = {
        "version": VERSION,
        "shapes": tuple(tuple(parameter.shape) for parameter in parameters),
        "parts": part_names(parameters),
        "checksums": (shard_name(parameters), checksums),
    }
    if fingerprints:
        saved[FINGERPRINTS_KEY] = fingerprints


def _for_state_dict(key: str, part: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    if key == SCALES and isinstance(parameter, SplitTensor):
        return part.as_subclass(_ScalesOfPart)
    if key == FINGERPRINTS:
        return part.as_subclass(spill.SpilledTensor)
    if not tensors.is_sharded(parameter):
        part = part.as_subclass(spill.SpilledTensor)
    elif part.dtype == torch.int16:
        part = part.view(SHARDED_REMAINDER_DTYPE)
    return tensors.placed_like(parameter, part)


def _copy_out(parameters: list[torch.Tensor], storage: Storage) -> list[dict[str, torch.Tensor]]:
    slots = [storage.slots[parameter] for parameter in parameters]
    parts = [slot.form.parts() for slot in slots]
    sizes = [math.prod(shape) * dtype.itemsize for own in parts for shape, dtype in own.values()]
    capacity = sum(map(spill.room_for, sizes))
    folder = storage.roomiest_folder()
    copies: list[dict[str, torch.Tensor]] = []
    offsets = {}
    forms = {slot.number: slot.form for slot in slots}
    other_optimizers.give_them_copies()
    try:
        # Not private, since `torch.distributed.checkpoint` loads by writing to a state dict.
        file = spill.SpillFile.create(folder, max(capacity, 1), private=False)
        for parameter, slot, own in zip(parameters, slots, parts, strict=True):
            copies.append({})
            for key, (shape, dtype) in own.items():
                offsets[slot.number, key], marked = file.allocate(math.prod(shape) * dtype.itemsize)
                copy = marked[len(spill.MARK) :].view(dtype).view(shape)
                copies[-1][key] = _for_state_dict(key, copy, parameter)

        def write(number: int, part: _engine.StatePart, offset: int, content: bytes) -> None:
            file.put(offsets[number, forms[number].key_of(part)] + offset, content)

        with storage.engine() as engine:
            engine.inspect([slot.number for slot in slots], write)
    except OSError as error:
        raise OptimizerFailure(
            f"cannot copy {_engine.format_bytes(capacity)} of state to {folder} for a state dict: "
            f"{error.strerror}. The optimizer is unharmed. Free some space there, and try again."
        ) from None
    return copies
