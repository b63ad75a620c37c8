"""Finds attention and MLP blocks, inside which activations can stay split on X."""

import copy
import operator
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import fx, nn

from tiercel.torch.parallel.bytecode import is_straight_line
from tiercel.torch.parallel.survey import Survey, is_observed, widths_of

# The attention of earlier versions has not been tried, so it gets the layout that suits any layer.
OLDEST_TRANSFORMERS = 5
# These take the number of heads from the width of their projections.
_GROUPED_ATTENTION = ("LlamaAttention", "MistralAttention", "Qwen2Attention", "Qwen3Attention")

_ELEMENTWISE_MODULES = (
    *(nn.Dropout, nn.ELU, nn.GELU, nn.Hardswish, nn.Identity, nn.LeakyReLU, nn.Mish, nn.ReLU),
    *(nn.ReLU6, nn.SELU, nn.Sigmoid, nn.SiLU, nn.Softplus, nn.Tanh),
)
_ELEMENTWISE_CALLS = (
    *(F.dropout, F.elu, F.gelu, F.leaky_relu, F.mish, F.relu, F.silu, F.softplus),
    *(torch.relu, torch.sigmoid, torch.square, torch.tanh),
    *(operator.add, operator.mul, operator.pow, operator.sub, operator.truediv),
    *("pow", "relu", "sigmoid", "square", "tanh"),
)


@dataclass(frozen=True)
class FoundBlock:
    owner: nn.Module
    opening: tuple[nn.Module, ...]  # They read one input, in this order.
    closing: nn.Module
    heads: int = 0  # An MLP has none.

    @property
    def most_parts(self) -> int:
        return self.heads or widths_of(self.closing)[0]


def find_blocks(survey: Survey) -> list[FoundBlock]:
    blocks: list[FoundBlock] = []
    for module in survey.model.modules():
        free = {child for child in module.children() if survey.may_join_a_block(child)}
        if len(free) < 2 or "forward" in vars(module):
            continue
        attention = _as_attention(module)
        for block in [attention] if attention else _mlps_in(module, free):
            layers = {*block.opening, block.closing}
            if layers <= free and len({layer.weight.dtype for layer in layers}) == 1:
                blocks.append(block)
                free -= layers
    return blocks


def _as_attention(module: nn.Module) -> FoundBlock | None:
    kind = type(module)
    if not kind.__module__.startswith("transformers.models."):
        return None
    if int(sys.modules["transformers"].__version__.partition(".")[0]) < OLDEST_TRANSFORMERS:
        return None
    if kind.__name__ == "GPT2Attention" and not module.is_cross_attention:
        return FoundBlock(module, (module.c_attn,), module.c_proj, module.num_heads)
    if kind.__name__ in _GROUPED_ATTENTION:
        opening = (module.q_proj, module.k_proj, module.v_proj)
        heads = getattr(module.q_proj, "out_features", 0) // module.head_dim
        return FoundBlock(module, opening, module.o_proj, heads)
    return None


class _ChildTracer(fx.Tracer):
    def is_leaf_module(self, *_: object) -> bool:
        return True


def _mlps_in(module: nn.Module, free: set[nn.Module]) -> Iterator[FoundBlock]:
    """Layers whose outputs reach one other layer and nothing else, value by value."""
    kind: type = type(module)
    if type(module).forward is not nn.Sequential.forward and not is_straight_line(kind):
        return
    try:
        nodes = list(_ChildTracer().trace(copy.copy(module)).nodes)
    except Exception:  # Whatever the user's code makes of a symbolic input, it is no plain MLP.
        return
    called = {n: module.get_submodule(n.target) for n in nodes if n.op == "call_module"}
    counts = Counter(called.values())
    linears = {node: layer for node, layer in called.items() if layer in free}

    for closing, layer in linears.items():
        inside, fresh = set(), set(closing.all_input_nodes)
        while fresh:
            inside |= fresh
            fresh = {each for node in fresh - linears.keys() for each in node.all_input_nodes}
        opening = [node for node in linears if node in inside]
        end = nodes.index(closing)
        if (
            all(node in linears or _is_elementwise(node, called.get(node)) for node in inside)
            and all(user in inside or user is closing for node in inside for user in node.users)
            # Any other dropout in between would draw from the stream of a rank's own part.
            and set(nodes[end - len(inside) : end]) == inside
            and len({tuple(node.all_input_nodes) for node in opening}) == 1
            and all(counts[linears[node]] == 1 for node in (*opening, closing))
            and all(widths_of(linears[node])[1] == widths_of(layer)[0] for node in opening)
        ):
            yield FoundBlock(module, tuple(linears[node] for node in opening), layer)


def _is_elementwise(node: fx.Node, module: nn.Module | None) -> bool:
    if module is None:
        return node.op in ("call_function", "call_method") and node.target in _ELEMENTWISE_CALLS
    kind = type(module)
    known = kind in _ELEMENTWISE_MODULES or kind.__module__ == "transformers.activations"
    return known and not is_observed(module) and not module.state_dict()
