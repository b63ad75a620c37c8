"""A state dict holds copies of split weights, so a write to one would not reach the model."""

import weakref
from typing import NamedTuple

import torch

from tiercel.errors import UserError
from tiercel.torch.parallel.shards import Shard


class _Copy(NamedTuple):
    shard: Shard
    whole: weakref.ref[torch.Tensor]
    witness: torch.Tensor  # It shares the copy's count of writes, and holds none of its memory.
    writes: int


class StateCopies:
    """Those that state dicts have handed out."""

    def __init__(self) -> None:
        self._copies: list[_Copy] = []

    def watch(self, shard: Shard, whole: torch.Tensor) -> None:
        if not whole.is_inference():
            witness = whole.detach()
            witness.data = whole.new_empty(0)
            self._copies.append(_Copy(shard, weakref.ref(whole), witness, whole._version))

    def forget(self, shard: Shard) -> None:
        """Loading gives the weight its values, whatever was written before."""
        self._copies = [copy for copy in self._copies if copy.shard is not shard]

    def refuse_lost_writes(self) -> None:
        for copy in self._copies:
            if copy.witness._version != copy.writes:
                raise UserError(
                    f"The state dict's {copy.shard.placement.weight} was changed in place, but it "
                    "is a copy of a split weight. Give that dict to model.load_state_dict, or "
                    "change a clone if the model should stay as it is."
                )
        self._copies = [copy for copy in self._copies if copy.whole() is not None]
