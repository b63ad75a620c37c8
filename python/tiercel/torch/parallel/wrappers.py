"""DDP would mix the parts of different ranks, so it is refused around a parallel model."""

from collections.abc import Iterator
from typing import NoReturn

from torch import nn

from tiercel.errors import UserError


def _refuse() -> NoReturn:
    raise UserError(
        "A model cannot be under both parallelize and DistributedDataParallel, which Trainer and "
        "accelerate add by themselves. With a Trainer, call tiercel.torch.parallelize(trainer) "
        "before train(). In a loop of your own, do not wrap or prepare the model."
    )


class _Refusal:
    def __iter__(self) -> Iterator[str]:
        _refuse()


def refuse_ddp_on(model: nn.Module) -> None:
    """DDP reads this list before it changes anything."""
    model._ddp_params_and_buffers_to_ignore = _Refusal()


def refuse_ddp_around(module: nn.Module) -> None:
    """For a DDP that was given a module which holds the model."""
    ddp = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    if ddp is not None and module in ddp.modules():
        _refuse()
