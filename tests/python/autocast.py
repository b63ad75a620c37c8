"""PyTorch's bf16 autocast, at the speed of fp32 on any CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
PRODUCTS = {
    aten.mm.default,
    aten.addmm.default,
    ATTENTION,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
}


class WidenedProducts(TorchDispatchMode):
    """A bf16 product sums in fp32 and rounds once, but takes minutes without bf16 instructions.

    This has the fp32 kernels make the same sums.
    """

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation not in PRODUCTS or args[0].dtype != torch.bfloat16:
            return operation(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs))
        result = operation(*args, **kwargs)
        if operation is ATTENTION:
            output, log_sums = result
            return output.bfloat16(), log_sums
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)


def with_autocast(model):
    """As accelerate prepares a model for mixed precision."""
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    return model
