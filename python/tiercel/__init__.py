"""Train language models that do not fit in the memory at hand."""

from importlib import import_module as _import_module
from sys import modules as _modules
from typing import TYPE_CHECKING
from typing import Any as _Any

from tiercel._bootstrap import version as __version__
from tiercel.errors import Paused, RunError, UserError

# These are imported when first used, since a command or a rank needs few of them.
_ORIGINS = {
    "EvalResult": "eval_result.EvalResult",
    "GenerateResult": "generation.GenerateResult",
    "TrainResult": "training.TrainResult",
    "audit": "auditing.audit",
    "data": "inspection.data",
    "doctor": "machine.doctor",
    "eval": "evaluation.evaluate",
    "export": "exporting.export",
    "generate": "generation.generate",
    "merge": "merging.merge",
    "plan": "planning.plan",
    "train": "training.train",
}

if TYPE_CHECKING:
    from tiercel.auditing import audit
    from tiercel.eval_result import EvalResult
    from tiercel.evaluation import evaluate as eval
    from tiercel.exporting import export
    from tiercel.generation import GenerateResult, generate
    from tiercel.inspection import data
    from tiercel.machine import doctor
    from tiercel.merging import merge
    from tiercel.planning import plan
    from tiercel.training import TrainResult, train

__all__ = [
    "EvalResult",
    "GenerateResult",
    "Paused",
    "RunError",
    "TrainResult",
    "UserError",
    "__version__",
    "audit",
    "data",
    "doctor",
    "eval",
    "export",
    "generate",
    "merge",
    "plan",
    "train",
]


def __getattr__(name: str) -> _Any:
    """Also imports `tiercel.torch`, and PyTorch with it, only when it is first used."""
    if name == "torch":
        return _import_module("tiercel.torch")
    if name not in _ORIGINS:
        raise AttributeError(f"module 'tiercel' has no attribute '{name}'")
    module, _, member = _ORIGINS[name].partition(".")
    return getattr(_import_module(f"tiercel.{module}"), member)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Lightning reads its checkpoint before `configure_optimizers` first uses `tiercel.torch`, whose
# import is what keeps the state in that checkpoint out of memory.
if "lightning" in _modules or "pytorch_lightning" in _modules:
    _import_module("tiercel.torch")
