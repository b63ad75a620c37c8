"""Takes a state dict of ours or of `torch.optim.AdamW`. All is checked before anything changes."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from tiercel import _engine
from tiercel.torch.optimizer import checks, saving, tensors
from tiercel.torch.optimizer.checks import OptimizerMisuse
from tiercel.torch.optimizer.saving import FINGERPRINTS_KEY, OWN_KEY, StateDict
from tiercel.torch.optimizer.storage import CODE_KEYS, FINGERPRINTS, SCALES, Form, Slot, Storage
from tiercel.torch.optimizer.stored_tensor import StoredTensor
from tiercel.torch.parallel.split_tensor import SplitTensor

Groups = list[dict[str, Any]]

PART_KEYS = (*(part.name for part in _engine.StatePart), *CODE_KEYS.values())
REMAINDER_DTYPES = (torch.int16, saving.SHARDED_REMAINDER_DTYPE)
# They choose among PyTorch's implementations, and the first would move step counts to a GPU.
IGNORED_SETTINGS = ("fused", "foreach")


def take_moments(
    saved: StateDict, groups: Groups, named: list[tuple[str, torch.Tensor]], storage: Storage
) -> StateDict:
    """Returns what is left for the base class to load: the groups and the step counts."""
    _check_structure(saved)
    own = _own_entry(saved)
    _check_same_model(saved["param_groups"], own, groups, named)
    saved_groups = [_settings_of(group) for group in saved["param_groups"]]
    shard, checksums = own["checksums"]
    if shard != saving.shard_name([parameter for _, parameter in named]):
        checksums = {}
    fingerprints = saved.get(FINGERPRINTS_KEY)
    if not checksums or not isinstance(fingerprints, Mapping):
        fingerprints = {}

    numbers = [number for group in saved_groups for number in group["params"]]
    rest = {}
    slots: dict[torch.Tensor, Slot] = {}
    sources = []
    saved_parts = dict(zip(numbers, own["parts"], strict=False))
    for number, (name, parameter) in zip(numbers, named, strict=True):
        if not (entry := saved["state"].get(number)) or parameter in slots:
            continue
        checks.check_dtype(parameter, name)
        form = Form.of(parameter, storage.moments, name)
        hashes = fingerprints.get(number)
        if saved_parts.get(number):
            entry = _with_parts_labelled(entry, parameter)
        elif isinstance(parameter, SplitTensor):
            hashes = None  # They are of the whole matrix's blocks.
        sources.append(at_hand(parts_of(entry, parameter, form, name, hashes)))
        _check_sums(entry, checksums.get(number, {}), name)
        slots[parameter] = Slot(len(slots), form)
        rest[number] = {key: value for key, value in entry.items() if key not in PART_KEYS}
        rest[number]["step"] = saving.step_count(steps_in(entry, name))

    in_order = list(slots.values())

    def read(number: int, part: _engine.StatePart, begin: int, end: int) -> object:
        return in_order[number].run_of(sources[number], part, begin, end)

    with storage.engine() as engine:
        engine.restore([slot.form.for_engine() for slot in in_order], read)
        storage.slots = slots
    return {"state": rest, "param_groups": saved_groups}


def _with_parts_labelled(entry: Mapping[str, Any], parameter: SplitTensor) -> dict[str, Any]:
    """Earlier versions saved plain parts, and said which they were only in our own entry."""
    return {
        key: parameter.like(value)
        if key in PART_KEYS
        and not isinstance(value, SplitTensor)
        and getattr(value, "shape", None) == parameter.part.shape
        else value
        for key, value in entry.items()
    }


def _refuse_other_model(difference: str) -> NoReturn:
    raise OptimizerMisuse(
        f"this optimizer state was saved from another model: {difference}. Load the state that "
        "belongs to this model, with its parameters in the same groups and order."
    )


def _check_structure(saved: StateDict) -> None:
    state, groups = saved.get("state"), saved.get("param_groups")
    if not (
        isinstance(state, Mapping)
        and all(isinstance(entry, Mapping) for entry in state.values())
        and isinstance(groups, list | tuple)
        and all(isinstance(group, Mapping) for group in groups)
        and all(isinstance(group.get("params"), list | tuple) for group in groups)
    ):
        raise OptimizerMisuse(
            "this is no optimizer's state dict, which has `state` and `param_groups`. Pass what "
            "`optimizer.state_dict()` returned."
        )


def _own_entry(saved: StateDict) -> Mapping[str, Any]:
    """PyTorch's optimizer has none, and `torch.distributed.checkpoint` leaves ours out."""
    absent = {"version": saving.VERSION, "shapes": (), "parts": (), "checksums": ("", {})}
    own = saved.get(OWN_KEY, absent)
    version = own.get("version") if isinstance(own, Mapping) else None
    if version != saving.VERSION:
        raise OptimizerMisuse(
            f"this optimizer state has format {version!r}, and this Tiercel reads format "
            f"{saving.VERSION}. Load it with the version that saved it, or a later one."
        )
    match own:
        case {"shapes": [*shapes], "parts": [*_], "checksums": [str(), dict() as checksums]} if all(
            isinstance(item, kind)
            for items, kind in ((shapes, tuple | list), (checksums.values(), dict))
            for item in items
        ):
            return own
    raise OptimizerMisuse(f'the "{OWN_KEY}" entry of this state is damaged. Load an earlier state.')


def _check_same_model(
    saved_groups: Groups,
    own: Mapping[str, Any],
    groups: Groups,
    named: list[tuple[str, torch.Tensor]],
) -> None:
    theirs, ours = ([len(group["params"]) for group in side] for side in (saved_groups, groups))
    if theirs != ours:
        _refuse_other_model(f"its groups have {theirs} parameters, and this optimizer's {ours}")
    parts = saving.part_names([parameter for _, parameter in named])
    for (name, _), part, saved_part in zip(named, parts, own["parts"], strict=False):
        if saved_part and part != saved_part:
            held = f"part {part}" if part else "all of it"
            raise OptimizerMisuse(
                f"this state is of part {saved_part} of {name}, and this rank holds {held}. "
                "Have each rank save and load its own file, on the same grid."
            )
    for (name, parameter), shape in zip(named, own["shapes"], strict=False):
        # Earlier versions saved the shape of the part.
        is_of_part = isinstance(parameter, SplitTensor) and tuple(shape) == parameter.part.shape
        if tuple(shape) != parameter.shape and not is_of_part:
            _refuse_other_model(f"{name} had the shape {shape}, not {tuple(parameter.shape)}")


def _settings_of(saved_group: Mapping[str, Any]) -> dict[str, Any]:
    group = {key: value for key, value in saved_group.items() if key not in IGNORED_SETTINGS}
    group.setdefault("maximize", False)
    try:
        checks.check_settings(group | {"lr": abs(group.get("lr", math.nan))})
    except (OptimizerMisuse, TypeError) as error:
        raise OptimizerMisuse(f"this state is not one of plain AdamW: {error}") from None
    return group


def steps_in(entry: Mapping[str, Any], name: str) -> int:
    try:
        step = float(entry["step"])
    except (KeyError, TypeError, ValueError, RuntimeError):
        step = math.nan
    if not (step.is_integer() and 0 <= step < 2**53):
        raise OptimizerMisuse(f"the state of {name} has no valid `step`. Load a state of AdamW.")
    return int(step)


def at_hand(parts: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The engine cannot be asked for one tensor while it takes another."""
    return {
        key: values.clone() if isinstance(values, StoredTensor) else values
        for key, values in parts.items()
    }


def parts_of(
    entry: Mapping[str, Any],
    parameter: torch.Tensor,
    form: Form,
    name: str,
    fingerprints: object = None,
) -> dict[str, torch.Tensor]:
    """This rank's values of each part."""
    parts = {}
    for key, (shape, dtype) in form.parts().items():
        value = entry.get(key)
        zeros = torch.zeros((), dtype=dtype, device="cpu").expand(shape)
        if key == FINGERPRINTS:
            # Without them, the weights at the next step are taken for the right ones.
            fit = isinstance(fingerprints, torch.Tensor) and fingerprints.shape == shape
            parts[key] = fingerprints if fit else zeros
            continue
        if key == "remainder" and getattr(value, "dtype", None) not in REMAINDER_DTYPES:
            # The weights were not bf16, or PyTorch's optimizer has trained them since.
            parts[key] = zeros
            continue
        is_int8 = SCALES in form.parts()
        if is_int8 and SCALES in entry and not CODE_KEYS.keys().isdisjoint(entry):
            raise OptimizerMisuse(
                f"{name} has int8 moments, which are `exp_avg_codes`, `exp_avg_sq_codes` and "
                '`scales`. To set `exp_avg` or `exp_avg_sq`, give `moments="bf16"`.'
            )
        if (SCALES in entry) != is_int8:
            wanted = '"int8"' if SCALES in entry else '"fp32"` or `"bf16"'
            raise OptimizerMisuse(
                f"int8 moments do not convert to or from others. Give `moments={wanted}` to load "
                "this state."
            )
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_meta:
            raise OptimizerMisuse(f"the state of {name} has no `{key}`. Load a state of AdamW.")
        if key != SCALES and value.shape != parameter.shape:
            _refuse_other_model(
                f"{name} had the shape {tuple(value.shape)}, not {tuple(parameter.shape)}"
            )
        is_cut = isinstance(parameter, SplitTensor) and not isinstance(value, SplitTensor)
        if key in CODE_KEYS.values() and is_cut:
            raise OptimizerMisuse(
                f"the int8 moments of {name} are of the whole matrix, and cannot be split. Resume "
                "without parallelize."
            )
        values = tensors.local(value) if key == SCALES else tensors.local_for(parameter, value)
        values = values.view(dtype) if key == "remainder" else values
        if values.dtype != dtype and not (values.is_floating_point() and dtype.is_floating_point):
            raise OptimizerMisuse(
                f"`{key}` of {name} is {value.dtype}, not {dtype}. Load the state as it was saved."
            )
        if (found := tuple(values.shape)) != shape:
            raise OptimizerMisuse(
                f"`{key}` of {name} has the shape {found} on this rank, not {shape}. To load on "
                "other ranks than saved, go through torch.distributed.checkpoint."
            )
        parts[key] = values
    return parts


def _check_sums(entry: Mapping[str, Any], expected: Mapping[str, int], name: str) -> None:
    for key, checksum in expected.items():
        value = entry.get(key)
        if not isinstance(value, torch.Tensor) or saving.checksum(value) != checksum:
            raise OptimizerMisuse(
                f"`{key}` of {name} does not match its checksum, so this state is damaged. Load an "
                f'earlier one or, if you changed it yourself, delete its "{OWN_KEY}" entry.'
            )
