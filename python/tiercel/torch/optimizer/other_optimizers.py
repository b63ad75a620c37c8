"""PyTorch's optimizers keep the very tensors that they load, and ours lie in files."""

import functools
from typing import Any

import torch

from tiercel.torch.optimizer import spill, tensors


@functools.cache
def give_them_copies() -> None:
    """From now on they get ordinary memory. Call it only once there is such a file."""
    load = torch.optim.Optimizer.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
        load(self, state_dict)
        # A `ZeroRedundancyOptimizer` never uses its own `state`, and the one within may be ours.
        if not hasattr(self, "consolidate_state_dict"):
            for entry in self.state.values():
                if isinstance(entry, dict):
                    _copy_to_memory(entry)

    torch.optim.Optimizer.load_state_dict = load_state_dict


def _copy_to_memory(entry: dict[str, Any]) -> None:
    for key, value in entry.items():
        if isinstance(value, torch.Tensor) and spill.file_of(values := tensors.local(value)):
            entry[key] = value.clone()
            spill.done_reading(values)
