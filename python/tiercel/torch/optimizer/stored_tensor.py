"""The tensors in `optimizer.state`, whose values stay with the engine until an operation runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tiercel.torch.optimizer.checks import OptimizerMisuse
from tiercel.torch.optimizer.storage import Slot, Storage


@dataclass(frozen=True, eq=False)
class Part:
    """One tensor of a parameter's state, for as long as nothing else has taken its place."""

    storage: Storage
    parameter: torch.Tensor
    slot: Slot
    key: str
    assignments: int

    @property
    def is_current(self) -> bool:
        is_in_use = self.storage.slots.get(self.parameter) is self.slot
        return is_in_use and self.slot.assignments[self.key] == self.assignments

    def read(self) -> torch.Tensor:
        if not self.is_current:
            raise OptimizerMisuse(
                f"this `{self.key}` is of a state that the optimizer has since replaced. To keep "
                "its values, take a `.clone()` beforehand."
            )
        return self.storage.read(self.slot, self.key)


class StoredTensor(torch.Tensor):
    """A view of a `Part`. An operation reads all of that, and writes it back if it changed it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    part: Part
    is_whole: bool

    @staticmethod
    def of(part: Part, device: torch.device, view: torch.Tensor | None = None) -> "StoredTensor":
        """`view` gives only the dtype, the shape, the strides and the offset."""
        shape, dtype = part.slot.form.parts()[part.key]
        like = torch.empty(shape, dtype=dtype, device="meta") if view is None else view
        with torch.inference_mode(False):  # An inference tensor can be no view of another kind.
            tensor: StoredTensor = torch.Tensor._make_wrapper_subclass(
                StoredTensor,
                like.shape,
                like.stride(),
                like.storage_offset(),
                dtype=like.dtype,
                device=device,
            )
        torch._C._set_throw_on_mutable_data_ptr(tensor)
        tensor.part, tensor.is_whole = part, view is None
        return tensor

    @classmethod
    def __torch_dispatch__(
        cls, operation: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Under `inference_mode`, those that may or may not copy arrive whole, such as `reshape`.
        if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        # Collectives do not declare what they write.
        if torch.Tag.inplace_view in operation.tags or operation.namespace == "c10d":
            raise OptimizerMisuse(
                f"{operation} cannot work on a tensor in the state of tiercel.torch.AdamW. Apply "
                "it to a `.clone()`, and assign that to `optimizer.state[parameter][key]`."
            )
        if operation.is_view:
            return args[0]._views_from(operation, args[1:], kwargs)

        wholes: dict[Part, torch.Tensor] = {}
        stored_by_id: dict[int, StoredTensor] = {}

        def fetch(stored: StoredTensor) -> torch.Tensor:
            if stored.part not in wholes:
                wholes[stored.part] = stored.part.read().to(stored.device)
            values = stored._view_of(wholes[stored.part])
            stored_by_id[id(values)] = stored
            return values

        fetched_args, fetched_kwargs = tree_map_only(StoredTensor, fetch, (args, kwargs))
        result = operation(*fetched_args, **fetched_kwargs)
        for part in {stored.part for stored in _written_by(operation, args, kwargs)}:
            part.storage.write(part.slot, {part.key: wholes[part]})
        return tree_map_only(torch.Tensor, lambda each: stored_by_id.get(id(each), each), result)

    def _view_of(self, whole: torch.Tensor) -> torch.Tensor:
        view = torch.empty(0, dtype=self.dtype, device=whole.device)
        return view.set_(whole.untyped_storage(), self.storage_offset(), self.shape, self.stride())

    def _views_from(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        shape, dtype = self.part.slot.form.parts()[self.part.key]
        views = operation(
            self._view_of(torch.empty(shape, dtype=dtype, device="meta")), *args, **kwargs
        )
        return tree_map_only(
            torch.Tensor, lambda view: self.of(self.part, self.device, view), views
        )

    # PyTorch dispatches none of these.

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise OptimizerMisuse(
                "`.data` cannot change the shape or the dtype of a tensor in the state of "
                "tiercel.torch.AdamW. Assign to `optimizer.state[parameter][key]`."
            )
        self.copy_(values.detach())

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # It is a copy, so a write would be lost.
        return array

    def __repr__(self) -> str:
        return repr(self.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()


def _written_by(operation: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[StoredTensor]:
    for place, argument in enumerate(operation._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            given = args[place] if place < len(args) else kwargs.get(argument.name)
            yield from (each for each in tree_leaves(given) if isinstance(each, StoredTensor))
