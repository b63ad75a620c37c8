"""Labels for the goldfish loss, from the engine's own mask."""

import difflib
import operator
from collections.abc import Mapping

import torch

from tiercel import _engine
from tiercel.errors import UserError

IGNORED = -100
OPTIONS = ("k", "context")
OTHER_TARGETS = ("shift_labels", "decoder_input_ids")
ID_TYPES = (torch.int64, torch.int32, torch.int16, torch.uint32, torch.uint16, torch.uint8)


def goldfish(
    input_ids: torch.Tensor,
    k: int = _engine.defaults["goldfish_one_in"],
    *,
    context: int = _engine.defaults["goldfish_context"],
    labels: torch.Tensor | None = None,
    attention_mask: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    seq_idx: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    **rest_of_batch: object,
) -> torch.Tensor:
    """Labels for `transformers` that leave out the targets which `--goldfish k` would.

    The last axis of `input_ids` is a document, less the padding that `attention_mask` marks, unless
    `position_ids`, `seq_idx` or `cu_seq_lens_q` divide it. The result is a copy of `labels`, or
    else of `input_ids`, unshifted, in int64 and on the same device. It is -100 for dropped tokens,
    for padding and for each document's first token. Other keys of a batch are ignored.
    """
    _check_ignorable(rest_of_batch)
    ids = _on_host("input_ids", input_ids, input_ids)
    if ids.dtype not in ID_TYPES or ids.dim() == 0:
        raise TypeError(
            f"input_ids must be rows of integers, not {ids.dtype} of shape {list(ids.shape)}."
        )
    is_real = torch.ones_like(ids, dtype=torch.bool)
    if attention_mask is not None:
        is_real = _on_host("attention_mask", attention_mask, ids) != 0
    is_target = torch.ones_like(is_real)
    if labels is not None:
        is_target = _on_host("labels", labels, ids).long() >= 0

    starts = is_real.cumsum(-1) == 1
    if position_ids is not None:
        # A collator may count from another number than 0.
        positions = _on_host("position_ids", position_ids, ids, shared_by_rows=True)
        starts |= positions == 0
        starts[..., 1:] |= positions[..., 1:] <= positions[..., :-1]
    if seq_idx is not None:
        starts[..., 1:] |= _on_host("seq_idx", seq_idx, ids, shared_by_rows=True).diff() != 0
    if cu_seq_lens_q is not None:
        starts |= _starts_at(cu_seq_lens_q, is_real)
    if all(given is None for given in (attention_mask, position_ids, seq_idx, cu_seq_lens_q)):
        starts |= _separators(is_target)

    is_dropped = ~is_real
    is_dropped[is_real] = _find_dropped(
        ids.long()[is_real], starts[is_real], is_target[is_real], k, context
    )
    labels = torch.as_tensor(input_ids if labels is None else labels)
    return labels.long().masked_fill(is_dropped.to(labels.device), IGNORED)


def _check_ignorable(rest_of_batch: Mapping[str, object]) -> None:
    for name, value in rest_of_batch.items():
        if name in OTHER_TARGETS and value is not None:
            raise ValueError(
                f"goldfish() makes the labels of a causal model from input_ids, and a batch with "
                f"`{name}` has other targets. Make the labels first, and `{name}` from them."
            )
        for meant in difflib.get_close_matches(name.lower(), OPTIONS, n=1, cutoff=0.8):
            raise TypeError(f"goldfish() has no argument `{name}`. Did you mean `{meant}`?")


def _starts_at(offsets: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
    """Flash attention's offsets count through all rows, with or without their padding."""
    offsets = torch.as_tensor(offsets).cpu().long().flatten()
    counted = is_real if offsets[-1] == is_real.sum() else torch.ones_like(is_real)
    if offsets[-1] != counted.sum():
        raise ValueError(
            f"cu_seq_lens_q ends at {int(offsets[-1])}, and input_ids has {counted.numel()} tokens."
        )
    return counted & torch.isin(counted.flatten().cumsum(0).view(is_real.shape) - 1, offsets)


def _separators(is_target: torch.Tensor) -> torch.Tensor:
    """A collator that flattens texts into one row may mark them only by a first label of -100."""
    is_one_row = is_target.dim() == 2 and len(is_target) == 1
    if is_one_row and not is_target[0, :1].any() and (is_target[0, 1:] | is_target[0, :-1]).all():
        return ~is_target
    return torch.zeros_like(is_target)


def _find_dropped(
    ids: torch.Tensor, starts: torch.Tensor, is_target: torch.Tensor, k: int, context: int
) -> torch.Tensor:
    narrow = ids.int()
    if (wrong := ids[(narrow != ids) | (ids < 0)]).numel():
        raise ValueError(
            f"input_ids holds {wrong[0].item()}, which is no token id. If it is padding, give an "
            "attention_mask. If these are labels, give them as labels= beside the ids."
        )
    kept = narrow.masked_fill(~is_target, -1)
    try:
        mask = _engine.Goldfish(operator.index(k), operator.index(context))
        mask.drop_targets(narrow, starts, kept)
    except UserError as error:
        raise ValueError(str(error)) from None
    return kept < 0


def _on_host(
    name: str, tensor: torch.Tensor, ids: torch.Tensor, shared_by_rows: bool = False
) -> torch.Tensor:
    if hasattr(tensor, "__array_interface__"):  # NumPy's.
        tensor = torch.as_tensor(tensor)
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}.")
    if tensor.shape != ids.shape and not (shared_by_rows and tensor.shape == (1, *ids.shape[1:])):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, and must have that of input_ids, "
            f"{list(ids.shape)}."
        )
    return tensor.cpu()
