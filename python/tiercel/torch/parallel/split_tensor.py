"""A tensor that acts as a whole matrix, of which each rank stores a part.

PyTorch's DTensor does that too, but it cannot describe parts that end where attention heads do,
and it refuses to meet plain tensors, which the parameters that stay whole are.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.optim import optimizer
from torch.utils import _foreach_utils

from tiercel.errors import UserError
from tiercel.torch.parallel import operations
from tiercel.torch.parallel.placement import Placement
from tiercel.torch.parallel.split import copy_of


class SplitTensor(operations.Parted):
    """Split weights are of this class, and so are their gradients and their optimizer's state."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, _types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return operations.run(operations.Call(operator, args, kwargs or {}))

    def whole(self) -> torch.Tensor:
        """A plain copy. All ranks call it."""
        return operations.gathered(self, "read")

    def part_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's values of `tensor`, which has the whole matrix's shape. It may be a view."""
        if isinstance(tensor, SplitTensor):
            own, other = self.placement, tensor.placement
            if tensor.is_matrix and other == own:
                return tensor.part
            if other.grid is None and other != own:
                raise UserError(
                    f"This saved tensor is of part {other.name} of {other.weight}, and this rank "
                    f"holds part {own.name} of {own.weight}. Have each rank save and load its own "
                    "file, and give parallelize the grid that saved it."
                )
            tensor = tensor.whole()
        return self.placement.part_of(tensor.detach())

    def placed_alike(self, tensor: torch.Tensor) -> "SplitTensor":
        """`tensor`, split as this one is. It keeps no more than its part in memory."""
        part = self.part_in(tensor)
        is_shared = isinstance(tensor, SplitTensor) and part is tensor.part
        return self.like(part if is_shared else copy_of(part))

    def take_over(self, parameter: torch.nn.Parameter) -> None:
        """Turns `parameter` into this tensor. Ties and optimizers still hold the same object."""
        self.requires_grad_(parameter.requires_grad)
        # torch.utils.swap_tensors would refuse a parameter that an earlier pass still refers to.
        state = vars(self) | {"_is_param": True}
        parameter.__class__, self.__class__ = type(self), type(parameter)
        torch._C._swap_tensor_impl(parameter, self)
        vars(parameter).update(state)
        for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if registered := getattr(parameter, hooks):
                setattr(parameter, hooks, registered)

    @property
    def data(self) -> torch.Tensor:
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """`module.to` moves and converts parameters this way."""
        if not self.is_matrix or value.shape != self.shape:
            raise UserError(
                f"{self.placement.weight} is split, and keeps its shape {tuple(self.shape)}. "
                "Resize it before parallelize."
            )
        placed = self.placed_alike(value)
        torch.Tensor.data.__set__(self, placed)
        self.part = placed.part

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.whole().numpy(force=force)
        array.flags.writeable = False  # It is a copy, so a write would be lost.
        return array

    def data_ptr(self) -> NoReturn:
        raise UserError(operations.NO_ADDRESS)

    def __repr__(self) -> str:
        """It exchanges nothing, so one rank may print it."""
        return f"SplitTensor(shape={tuple(self.shape)}, part {self.placement.name}: {self.part})"

    def __deepcopy__(self, _memo: object) -> torch.Tensor:
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copied, self.requires_grad) if is_parameter else copied

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        """A file gets this rank's part, and the record of which that is."""
        if not self.is_matrix:
            raise UserError("A view of a split tensor cannot be saved. Save its whole().")
        return saved_part, (self.part, *self.placement.record())

    # With the next three, torch.distributed.checkpoint saves the parts, and loads them on any grid.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        return [ChunkStorageMetadata(at, piece.shape) for at, piece in self._pieces().items()]

    def __create_write_items__(self, key: str, _tensor: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties(dtype=self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(key, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return self._pieces()[index.offset]

    def _pieces(self) -> dict[torch.Size, torch.Tensor]:
        if not self.is_matrix:
            raise UserError("A view of a split tensor cannot be saved. Save its whole().")
        return self.placement.pieces_of(self.part)


def saved_part(part: torch.Tensor, splits: list[Any], weight: str) -> SplitTensor:
    """Files name this function, so it must keep its name, its module and its arguments."""
    return SplitTensor(part, Placement.from_record(splits, weight, tuple(part.shape[:-2])))


torch.serialization.add_safe_globals([saved_part])


def allow_in_foreach() -> None:
    """As DTensor does. Clipping then takes one exchange, and not one for each weight."""
    for types in (optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types):
        if SplitTensor not in types:
            types.append(SplitTensor)
