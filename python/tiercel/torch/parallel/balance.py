"""The routers' load-balancing loss over a whole batch, of which a model sees only a share.

It is a product of two means over the tokens, so it is not the mean of the shares' losses.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from tiercel.torch.parallel.grid import Axis


@dataclass(frozen=True)
class Balance:
    """Of one share, summed over its layers and tokens. The tensors have a value for each expert."""

    weight: float
    added: torch.Tensor  # What the model has added to its loss.
    choices: torch.Tensor
    probabilities: torch.Tensor
    rows: float

    def part_of_whole(self, world: Axis) -> tuple[torch.Tensor, float]:
        """This rank's term of the whole batch's weighted loss, and the sum of all ranks' terms."""
        rows, *choices = world.totals([self.rows, *self.choices.tolist()])
        term = self._term(self.choices.new_tensor(choices), rows)
        return term, world.totals([term.item()])[0]

    def is_what_was_added(self) -> bool:
        """A model of the user's own may define the loss otherwise."""
        return bool(self._term(self.choices, self.rows).isclose(self.added.float(), rtol=1e-3))

    def _term(self, choices: torch.Tensor, rows: float) -> torch.Tensor:
        return self.weight * len(choices) * (choices / rows * self.probabilities / rows).sum()


class Balances:
    """Notes, beside each loss that a model of `transformers` returns, what its routers did."""

    def __init__(self, model: torch.nn.Module, shares: int) -> None:
        self._of_loss = WeakTensorKeyDictionary()
        config: Any = getattr(model, "config", None)
        self._config: Any = config.get_text_config() if hasattr(config, "get_text_config") else None
        keys = ("router_aux_loss_coef", "num_experts_per_tok")
        self.are_noted = shares > 1 and all(hasattr(self._config, key) for key in keys)
        if self.are_noted:
            model.register_forward_hook(self._note, with_kwargs=True)

    def in_loss(self, loss: torch.Tensor) -> Balance | None:
        """None unless it is a loss as the model returned it."""
        version, balance = self._of_loss.get(loss, (None, None))
        is_known = balance and version == _version_of(loss) and balance.is_what_was_added()
        return balance if is_known else None

    def _note(self, model: Any, args: Any, kwargs: dict[str, Any], output: object) -> None:
        if not (isinstance(output, Mapping) and {"loss", "aux_loss", "router_logits"} <= {*output}):
            return
        if not torch.is_tensor(output["aux_loss"]) or not output["router_logits"]:
            return
        mask = kwargs.get("attention_mask", args[1] if len(args) > 1 else None)
        sums = [self._sums(logits, mask) for logits in output["router_logits"]]
        choices, probabilities, rows = map(sum, zip(*sums, strict=True))
        weight = getattr(model, "router_aux_loss_coef", self._config.router_aux_loss_coef)
        balance = Balance(weight, weight * output["aux_loss"], choices, probabilities, float(rows))
        self._of_loss[output["loss"]] = _version_of(output["loss"]), balance

    def _sums(self, logits: torch.Tensor, mask: object) -> tuple[torch.Tensor, ...]:
        probabilities = logits.flatten(0, -2).softmax(-1)
        chosen = probabilities.topk(self._config.num_experts_per_tok).indices
        is_real = torch.ones(len(chosen), device=logits.device)
        if isinstance(mask, torch.Tensor) and mask.numel() == len(chosen):
            is_real = mask.flatten().to(is_real)
        choices = is_real.new_zeros(logits.shape[-1])
        choices.index_add_(0, chosen.flatten(), is_real.repeat_interleave(chosen.shape[1]))
        return choices, (probabilities * is_real[:, None]).sum(0), is_real.sum()


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
