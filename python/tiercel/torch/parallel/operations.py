"""PyTorch's operators on split tensors. Each gives what it would on the whole matrices.

Elementwise work stays on a rank's part, and norms exchange a number a matrix. A view only notes
its strides. Any other operator gathers its operands, and keeps the rank's part of what it wrote.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tiercel.errors import UserError
from tiercel.torch.parallel.placement import Placement

aten = torch.ops.aten

NO_ADDRESS = (
    "This tensor, or the one that was assigned to its `data`, is split among ranks, so its values "
    "have no address. Use model.state_dict() or the split tensor's whole(), on all ranks."
)

# Elementwise, although PyTorch does not tag them so.
_ALSO_ELEMENTWISE = frozenset({
    *("_to_copy", "clone", "copy", "fill", "zero"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
    *("_fused_adagrad", "_fused_adam", "_fused_adamw", "_fused_sgd"),
})  # fmt: skip
_MAKE_NEW = (aten.new_empty, aten.new_empty_strided, aten.new_full, aten.new_ones, aten.new_zeros)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Parted(torch.Tensor):
    """A matrix or a stack of them, or a view of that, with no storage but `part`."""

    part: torch.Tensor
    placement: Placement

    def __new__(
        cls, part: torch.Tensor, placement: Placement, view: torch.Tensor | None = None
    ) -> Self:
        shape = placement.whole_shape
        size, strides, offset = (shape, None, None) if view is None else _geometry(view)
        self: Self = torch.Tensor._make_wrapper_subclass(
            cls, size, strides, offset, dtype=part.dtype, device=part.device
        )
        self.part, self.placement = part, placement
        torch._C._set_storage_data_ptr_access_error_msg(self.untyped_storage()._cdata, NO_ADDRESS)
        return self

    @property
    def is_matrix(self) -> bool:
        """False for a view that shows it in another shape or order."""
        return self.shape == self.placement.whole_shape and self.is_contiguous()

    def like(self, part: torch.Tensor) -> Self:
        """The matrix of which `part` is this rank's."""
        return type(self)(part, self.placement)


@dataclass
class Call:
    operator: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.operator(*self.args, **self.kwargs)

    @property
    def named(self) -> dict[str, Any]:
        return dict(zip(_names_of(self.operator), self.args, strict=False)) | self.kwargs

    @property
    def tensors(self) -> list[torch.Tensor]:
        return _tensors_in([*self.args, *self.kwargs.values()])

    @property
    def written(self) -> list[torch.Tensor]:
        named = self.named
        return _tensors_in([named.get(name) for name in _written_by(self.operator)])

    def mapped(self, change: Callable[[Any], Any]) -> "Call":
        kwargs = {name: change(value) for name, value in self.kwargs.items()}
        return Call(self.operator, [change(value) for value in self.args], kwargs)

    def with_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Call":
        def changed(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [changed(item) for item in value]
            return change(value) if isinstance(value, torch.Tensor) else value

        return self.mapped(changed)


def run(call: Call) -> Any:
    return _rule_for(call.operator)(call)


def gathered(tensor: Parted, verb: str) -> torch.Tensor:
    return _matrix_of(tensor, verb).as_strided(*_geometry(tensor))


@functools.cache
def _rule_for(operator: Any) -> Callable[[Call], Any]:
    name = operator.overloadpacket.__name__
    if name in ("detach_", "squeeze_", "t_", "transpose_", "unsqueeze_"):
        return _restride
    if operator.namespace != "aten" or torch.Tag.inplace_view in operator.tags:
        return _refuse
    if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return _decompose  # Only inference mode lets these through.
    if operator.is_view or name == "_unsafe_view":
        return _view
    if operator.overloadpacket in _MAKE_NEW:
        return _new
    if operator is aten.linalg_vector_norm.default:
        return _norm
    if operator is aten._foreach_norm.Scalar:
        return _norm_of_each
    if operator is aten._amp_foreach_non_finite_check_and_unscale_.default:
        return _unscale
    if name.startswith(("_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")):
        return _on_lists if _is_elementwise(name.removeprefix("_foreach_")) else _one_by_one
    is_pointwise = torch.Tag.pointwise in operator.tags and name != "equal"
    if is_pointwise or name.removesuffix("_") in _ALSO_ELEMENTWISE:
        return _elementwise
    return _on_wholes


def _is_elementwise(name: str) -> bool:
    name = name.removesuffix("_")
    packet = getattr(aten, name, None)
    # Some overloads of max and min are elementwise, but not the one that foreach runs.
    return name in _ALSO_ELEMENTWISE or (
        packet is not None
        and name not in ("max", "min")
        and any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())
    )


@functools.cache
def _names_of(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments]


@functools.cache
def _written_by(operator: Any) -> list[str]:
    arguments = operator._schema.arguments
    return [each.name for each in arguments if each.alias_info and each.alias_info.is_write]


def _tensors_in(values: list[Any]) -> list[torch.Tensor]:
    items = (item for each in values for item in (each if isinstance(each, list) else [each]))
    return [item for item in items if isinstance(item, torch.Tensor)]


def _geometry(tensor: torch.Tensor) -> tuple[Any, Any, int]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _matrix_of(tensor: Parted, verb: str) -> torch.Tensor:
    placement = tensor.placement
    placement.live_grid().meeting.hold(f"{verb} all of {placement.weight}", patient=False)
    return placement.joined(tensor.part)


def _refuse(call: Call) -> Any:
    raise UserError(
        f"{call.operator} does not work on a tensor that parallelize has split. Its gradients are "
        "averaged already, so use no DDP, FSDP or collective of your own on it. For a plain "
        "tensor, call its whole() on all ranks."
    )


def _restride(call: Call) -> Any:
    """These touch no values."""
    with torch._C._DisableTorchDispatch():
        return call()


def _decompose(call: Call) -> Any:
    return call.operator.decompose(*call.args, **call.kwargs)


def _view(call: Call) -> Any:
    base, *others = call.args
    views = [None]
    if not (base.is_matrix and call.operator is aten.detach.default):
        matrix = torch.empty(base.placement.whole_shape, dtype=base.dtype, device="meta")
        views = call.operator(matrix.as_strided(*_geometry(base)), *others, **call.kwargs)
        if any(view.dtype != base.dtype or view.is_neg() for view in tree_leaves(views)):
            _refuse(call)
    # A view shares its base's version counter, which a tensor of inference mode cannot.
    with torch.inference_mode(base.is_inference()):
        made = [type(base)(base.part, base.placement, view) for view in tree_leaves(views)]
    return made if call.operator._schema.returns[0].type.kind() == "ListType" else made[0]


def _new(call: Call) -> Any:
    """Autograd makes a gradient's copy this way, which should be split too."""
    model, size, *others = call.args
    shape = model.placement.whole_shape
    is_strided = call.operator.overloadpacket is aten.new_empty_strided
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    if tuple(size) != shape or (is_strided and others != [strides]):
        return call.operator(model.part, size, *others, **call.kwargs)
    others = [model.part.stride()] if is_strided else others
    return model.like(call.operator(model.part, model.part.shape, *others, **call.kwargs))


def _leader(call: Call) -> Parted | None:
    """The operand whose part all others can be cut to, if elementwise work can stay on parts."""
    tensors = call.tensors
    split = [each for each in tensors if isinstance(each, Parted)]
    plain = [each for each in tensors if not isinstance(each, Parted)]
    leader = next((each for each in split if each.placement.grid), split[0])
    own = leader.placement
    if not all(t.is_matrix and (t.placement is own or t.placement == own) for t in split):
        return None
    if not plain:
        return leader
    written = call.written
    is_fused = call.operator.__name__.startswith("_fused")  # It may write its step counts too.
    writes_plain = any(not isinstance(t, Parted) and (t.dim() or not is_fused) for t in written)
    # Within a loss, a plain operand may come from the data, which differs along Z.
    in_loss = not written and (in_backward() or any(each.requires_grad for each in tensors))
    if writes_plain or (in_loss and own.slices.axis.size > 1):
        return None
    return leader if all(_broadcasts(each.shape, leader.shape) for each in plain) else None


def _broadcasts(shape: torch.Size, whole: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, wanted) for size, wanted in pairs)


def _on_parts(call: Call, leader: Parted) -> Call:
    def part_of(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, Parted):
            return tensor.part
        if tensor.dim() == 0:
            return tensor
        return leader.placement.part_of(tensor.expand(leader.shape)).contiguous()

    return call.with_tensors(part_of)


def _elementwise(call: Call) -> Any:
    if (leader := _leader(call)) is None:
        return _on_wholes(call)
    result = _on_parts(call, leader)()
    if written := call.written:
        return written[0] if len(written) == 1 else tuple(written)
    if isinstance(result, torch.Tensor):
        return leader.like(result.contiguous())
    return tuple(leader.like(part.contiguous()) for part in result)


def _on_wholes(call: Call) -> Any:
    verb = f"run {call.operator} on"
    for tensor in call.tensors:
        if isinstance(tensor, Parted):
            tensor.placement.live_grid()  # Raises before any rank waits for this one.
    matrices: dict[int, torch.Tensor] = {}  # By their parts, so that views of one still alias.
    originals: dict[int, torch.Tensor] = {}

    def whole_of(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, Parted):
            return tensor
        if id(tensor.part) not in matrices:
            matrices[id(tensor.part)] = _matrix_of(tensor, verb)
        whole = matrices[id(tensor.part)].as_strided(*_geometry(tensor))
        originals[id(whole)] = tensor
        return whole

    on_wholes = call.with_tensors(whole_of)
    result = on_wholes()
    for tensor in call.written:
        if isinstance(tensor, Parted):
            tensor.part.copy_(tensor.placement.part_of(matrices[id(tensor.part)]))
    return tree_map_only(torch.Tensor, lambda each: originals.get(id(each), each), result)


def _items(call: Call) -> Iterator[Call]:
    """A call for each place in the lists of a foreach or fused operator."""
    # Some take their scalars in one tensor.
    packed = call.named.get("scalars")
    for index in range(len(next(each for each in call.args if isinstance(each, list)))):

        def item_of(value: Any, index: int = index) -> Any:
            is_list = isinstance(value, list) or (value is packed and value is not None)
            return value[index : index + 1] if is_list else value

        yield call.mapped(item_of)


def _one_by_one(call: Call) -> Any:
    """So that only one matrix is whole at a time."""
    results = [_on_wholes(item) for item in _items(call)]
    return None if results[0] is None else [each for (each,) in results]


def _on_lists(call: Call) -> Any:
    """One call on the rank's parts and the plain tensors among them, as fast as it was."""
    leaders, items = [], []
    for item in _items(call):
        leader, own = None, item
        if any(isinstance(each, Parted) for each in item.tensors):
            if (leader := _leader(item)) is None:
                return _one_by_one(call)
            # The lists are cut, but not what all their places have in common.
            own = _on_parts(item.mapped(lambda v: v if isinstance(v, list) else None), leader)
        leaders.append(leader)
        items.append(own.named)
    named = {
        name: [each for item in items for each in item[name]] if isinstance(value, list) else value
        for name, value in call.named.items()
    }
    results = call.operator(**named)
    if results is None:
        return None
    pairs = zip(leaders, results, strict=True)
    return [each if leader is None else leader.like(each.contiguous()) for leader, each in pairs]


def _norms(tensors: list[Parted], order: float, dtype: torch.dtype | None) -> list[torch.Tensor]:
    """The norm of the ranks' norms."""
    grid = tensors[0].placement.live_grid()
    names = ", ".join(each.placement.weight for each in tensors)
    grid.meeting.hold(f"take the norm of {names}", patient=False)
    own = [
        torch.linalg.vector_norm(
            each.part if each.part.numel() else each.part.new_zeros(1),
            order,
            dtype=torch.promote_types(dtype or each.dtype, torch.float32),
        ).to(tensors[0].device)
        for each in tensors
    ]
    totals = torch.linalg.vector_norm(grid.from_all_parts(torch.stack(own)), order, dim=0)
    pairs = zip(totals, tensors, strict=True)
    return [total.to(each.device, dtype or each.dtype, copy=True) for total, each in pairs]


def _norm(call: Call) -> Any:
    named = call.named
    tensor, order = named["self"], named.get("ord", 2)
    if not tensor.is_matrix or order <= 0 or named.get("dim") or named.get("keepdim"):
        return _on_wholes(call)
    return _norms([tensor], order, named.get("dtype"))[0]


def _norm_of_each(call: Call) -> Any:
    named = call.named
    tensors, order, dtype = named["self"], named.get("ord", 2), named.get("dtype")
    split = [each for each in tensors if isinstance(each, Parted)]
    grid = split[0].placement.grid
    if order <= 0 or not all(each.is_matrix and each.placement.grid is grid for each in split):
        return _one_by_one(call)
    plain = [each for each in tensors if not isinstance(each, Parted)]
    of_split = iter(_norms(split, order, dtype))
    of_plain = iter(call.operator(plain, order, dtype) if plain else ())
    return [next(of_split if isinstance(each, Parted) else of_plain) for each in tensors]


def _unscale(call: Call) -> None:
    """`GradScaler` must skip the step on all ranks if one has found an overflow."""
    gradients, found, inverse_scale = call.args
    split = [each for each in gradients if isinstance(each, Parted)]
    if not all(each.is_matrix for each in split):
        _refuse(call)
    parts = [each.part if isinstance(each, Parted) else each for each in gradients]
    call.operator(parts, found, inverse_scale)
    for grid in dict.fromkeys(each.placement.live_grid() for each in split):
        grid.meeting.hold("look for overflows", patient=False)
        found.copy_(grid.from_all_parts(found).amax(0))
