"""Ranks that share a model's weights say what they are about to do, before they exchange them."""

import zlib
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from tiercel.errors import RunError

# For work that a script may well do on one rank only, such as logging a norm.
SHORT_WAIT = timedelta(minutes=5)
PURPOSE_BYTES = 120

_REMEDY = (
    "Ranks that differ only in X, Y or Z must do the same with the model: call it, or read a whole "
    "weight or gradient, on all of them. Name layers that the data selects in parallelize's "
    "`exclude`, or move ranks from Z to D."
)


@dataclass(frozen=True)
class Meeting:
    """Collectives that do not match would hang, or mix up tensors of one size without a word."""

    size: int = 1
    group: dist.ProcessGroup = None  # Of its own, and on gloo, so that no GPU waits for it.

    def hold(self, purpose: str, *, patient: bool = True) -> None:
        if self.size == 1:
            return
        text = purpose.encode()
        padded = text[:PURPOSE_BYTES].ljust(PURPOSE_BYTES) + zlib.crc32(text).to_bytes(4, "little")
        own = torch.frombuffer(bytearray(padded), dtype=torch.uint8)
        said = [torch.empty_like(own) for _ in range(self.size)]
        try:
            work = dist.all_gather(said, own, self.group, async_op=True)
            work.wait() if patient else work.wait(SHORT_WAIT)
        except RuntimeError as error:
            raise RunError(
                f"This rank is about to {purpose}, but another has ended or never came. {_REMEDY}"
            ) from error
        for other in said:
            if not torch.equal(other, own):
                theirs = bytes(other[:PURPOSE_BYTES].tolist()).decode(errors="replace").rstrip()
                raise RunError(
                    f"This rank is about to {purpose}, and another to {theirs}. {_REMEDY}"
                )
