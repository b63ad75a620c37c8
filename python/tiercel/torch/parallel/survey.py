"""Which layers of a model can be split, and why the others cannot."""

import sys
from collections import defaultdict
from collections.abc import Iterable

from torch import nn

from tiercel.errors import UserError
from tiercel.torch.parallel.bytecode import weights_read_by
from tiercel.torch.parallel.stacks import Stack, is_stack

EXCLUDED = "it is excluded"
UNTIED = "it is an embedding that no linear layer is tied to"
SELECTED = "it is an expert, and ranks that share weights on Z would select different ones"
LARGE_VECTOR = 2**20


def kind_of(module: nn.Module) -> type[nn.Module] | None:
    """Linear, Embedding or the Conv1D of `transformers`, if it is one of them."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    return next((k for k in (nn.Linear, nn.Embedding, conv1d) if isinstance(module, k)), None)


def is_linear(module: nn.Module) -> bool:
    return kind_of(module) not in (None, nn.Embedding)


def stores_transposed(layer: nn.Module) -> bool:
    return not isinstance(layer, nn.Linear | nn.Embedding)


def widths_of(layer: nn.Module) -> tuple[int, int]:
    """The inputs and outputs of a linear layer that is still whole."""
    if type(weight := layer._parameters.get("weight")) is nn.Parameter and weight.dim() == 2:
        rows, columns = weight.shape
        return (rows, columns) if stores_transposed(layer) else (columns, rows)
    if stores_transposed(layer):
        return layer.nx, layer.nf
    return layer.in_features, layer.out_features


def is_observed(module: nn.Module) -> bool:
    """Whether the user's code sees what goes in and out."""
    hooks = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return any(getattr(module, name) for name in hooks) or "forward" in vars(module)


def large_parameters_of(module: nn.Module) -> set[str]:
    """Its own, but for the usual vectors, such as biases and the weights of norms."""
    own = module.named_parameters(recurse=False)
    return {name for name, each in own if each.dim() > 1 or each.numel() >= LARGE_VECTOR}


def _experts_of(module: nn.Module) -> list[nn.Module]:
    """Its children that are called experts, or are lists with an item for each output of a gate."""
    children = dict(module.named_children())
    gates = {
        widths_of(layer)[1]
        for name, child in children.items()
        if "gat" in name or "rout" in name
        for layer in child.modules()
        if is_linear(layer)
    }
    return [
        child
        for name, child in children.items()
        if ("expert" in name.lower() and "shared" not in name)
        or (isinstance(child, nn.ModuleList | nn.ModuleDict) and len(child) in gates)
    ]


class Survey:
    def __init__(self, model: nn.Module, exclude: Iterable[str], *, splits_experts: bool) -> None:
        self.model = model
        self._by_name = dict(model.named_modules(remove_duplicate=False))
        self._names = {module: name for name, module in model.named_modules()}
        self._parents = defaultdict(set)
        self._holders = defaultdict(list)
        self._at_address = defaultdict(set)
        self._reasons: dict[nn.Module, str] = {}
        for module in self._names:
            for child in module.children():
                self._parents[child].add(module)
            for parameter in module.parameters(recurse=False):
                self._holders[parameter].append(module)
                if type(parameter) is nn.Parameter:
                    self._at_address[parameter.data_ptr()].add(parameter)

        for name in exclude:
            if name not in self._by_name:
                raise UserError(
                    f"exclude: the model has no module {name!r}. Give names that "
                    "model.named_modules() lists."
                )
            self._reasons |= dict.fromkeys(self._by_name[name].modules(), EXCLUDED)
        for module, name in self._names.items():
            self._note_direct_reads(module, name)
            if not splits_experts:
                for expert in _experts_of(module):
                    for layer in filter(is_linear, expert.modules()):
                        self._reasons.setdefault(layer, SELECTED)
            if reason := self._own_reason(module):
                self._reasons.setdefault(module, reason)
        linears = [module for module in self._names if is_linear(module)]
        self._reasons |= {
            layer: reason
            for layer in linears
            if layer not in self._reasons and (reason := self._tie_reason(layer))
        }
        self.linears = [layer for layer in linears if layer not in self._reasons]
        self.stacks = [Stack(m) for m in self._names if is_stack(m) and m not in self._reasons]
        self.left_alone = self._left_alone()

    def name_of(self, module: nn.Module) -> str:
        return self._names[module]

    def tied_to(self, layer: nn.Module) -> list[nn.Module]:
        """Itself included."""
        return self._holders[layer.weight]

    def may_join_a_block(self, layer: nn.Module) -> bool:
        """Nothing but its parent may see its activations, or lay its parameters out."""
        return (
            is_linear(layer)
            and layer not in self._reasons
            and not is_observed(layer)
            and len(self._parents[layer]) == 1
            and all(len(self._holders[each]) == 1 for each in layer.parameters())
        )

    def with_ancestors(self, layers: Iterable[nn.Module]) -> set[nn.Module]:
        found, fresh = {self.model}, set(layers)
        while fresh:
            found |= fresh
            fresh = {parent for module in fresh for parent in self._parents[module]} - found
        return found

    def _left_alone(self) -> dict[str, str]:
        split = {module: {"weight"} for layer in self.linears for module in self.tied_to(layer)}
        split |= {stack.module: stack.names for stack in self.stacks}
        reasons = {}
        for module, name in self._names.items():
            large = large_parameters_of(module)
            if module not in split and (large or is_linear(module)):
                reasons[name] = self._reasons.get(module) or self._tie_reason(module) or UNTIED
            elif others := large - split.get(module, set()):
                reasons[name] = f"it is split, but not its {', '.join(sorted(others))}"
        return reasons

    def _note_direct_reads(self, module: nn.Module, name: str) -> None:
        reader: type = type(module)
        for path in weights_read_by(reader):
            if (read := self._by_name.get(f"{name}.{path}" if name else path)) is not None:
                self._reasons.setdefault(read, f"{reader.__name__} reads its weight directly")

    def _own_reason(self, module: nn.Module) -> str | None:
        if is_stack(module):
            return self._stack_reason(Stack(module))
        if (kind := kind_of(module)) is None:
            return f"only linear layers and experts are split, and not a {type(module).__name__}"
        if type(module).forward is not kind.forward or "forward" in vars(module):
            return f"this {type(module).__name__} has a forward method of its own"
        weight = module._parameters.get("weight")
        if type(weight) is not nn.Parameter or not weight.is_floating_point():
            return "its weight is computed, quantized or otherwise not a plain parameter"
        if len(self._at_address[weight.data_ptr()]) > 1:
            return "its weight shares memory with another parameter"
        if kind is nn.Embedding and (module.max_norm is not None or module.scale_grad_by_freq):
            return "it rescales its rows"
        return None

    def _stack_reason(self, stack: Stack) -> str | None:
        module = stack.module
        if any(getattr(each, "base_layer", None) is module for each in self._parents[module]):
            return "peft adds an adapter to its whole weights in each pass"
        if obstacle := stack.obstacle():
            return obstacle
        for weight in stack.weights.values():
            if len(self._holders[weight]) > 1 or len(self._at_address[weight.data_ptr()]) > 1:
                return "its weights are shared with another module"
        return None

    def _tie_reason(self, layer: nn.Module) -> str | None:
        for other in self.tied_to(layer):
            name = self._names[other] or "the model"
            if other in self._reasons or other._parameters["weight"] is not layer.weight:
                return f"its weight is tied to {name}, which stays whole"
            if stores_transposed(other) != stores_transposed(layer):
                return f"its weight is tied to {name}, which reads it transposed"
        return None
