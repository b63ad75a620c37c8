"""The experts of `transformers` 5, whose matrices are stacked in two tensors."""

from dataclasses import dataclass

from torch import nn

DOWN = "down_proj"
_DISPATCHER = "transformers.integrations.moe"


def is_stack(module: nn.Module) -> bool:
    """Whether it declares its layout, as a class with `use_experts_implementation` does."""
    return {"is_concatenated", "is_transposed", "has_bias", "has_gate"} <= vars(module).keys()


@dataclass(frozen=True)
class Stack:
    """Of a module that `is_stack`."""

    module: nn.Module

    @property
    def up(self) -> str:
        return "gate_up_proj" if self.module.has_gate else "up_proj"

    @property
    def weights(self) -> dict[str, nn.Parameter]:
        return {name: self.module._parameters[name] for name in (self.up, DOWN)}

    @property
    def names(self) -> set[str]:
        """Of all the parameters that its layout has."""
        suffixes = ("", "_bias") if self.module.has_bias else ("",)
        return {name + suffix for name in (self.up, DOWN) for suffix in suffixes}

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The experts, the width of the hidden state, and the inner width of one expert."""
        count, rows, columns = getattr(self.module, DOWN).shape
        return (count, columns, rows) if self.module.is_transposed else (count, rows, columns)

    @property
    def chosen(self) -> int:
        """By each token, as far as the configuration says. Only the planner needs it."""
        keys = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
        told = (getattr(self.module.config, key, None) for key in keys)
        return next((each for each in told if isinstance(each, int) and each > 0), 1)

    def obstacle(self) -> str | None:
        """Why it may compute something else than its layout says."""
        module, kind = self.module, type(self.module)
        defined_in = getattr(kind.forward, "__globals__", {}).get("__name__")
        if defined_in != _DISPATCHER or "forward" in vars(module):
            return f"this {kind.__name__} has a forward method of its own"
        names = {name for name, _ in module.named_parameters()}
        if names != self.names or getattr(module, "has_post_expert_norm", False):
            return "its experts have scales, norms or parameters beside two matrices and biases"
        for weight in self.weights.values():
            is_plain = type(weight) is nn.Parameter and weight.dim() == 3
            if not (is_plain and weight.is_floating_point() and weight.element_size() > 1):
                return "its weights are quantized or otherwise not plain parameters"
        return None
