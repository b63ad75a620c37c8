"""The optimizer, as PyTorch sees it."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tiercel import _engine
from tiercel.torch.host_share import update_threads
from tiercel.torch.optimizer import checks, entries, load_hook, loading, saving, tensors
from tiercel.torch.optimizer.checks import OptimizerMisuse
from tiercel.torch.optimizer.saving import StateDict
from tiercel.torch.optimizer.storage import Form, Storage

Place = str | os.PathLike[str]


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`, with its state within `memory` and otherwise on the `offload` paths.

    Args:
        memory: A cap on this process's buffers for the state, in bytes or as "2GiB". It is at
            least 1 MiB, and by default this rank's share of a quarter of what is free.
        offload: Folders or s3://bucket/prefix, each optionally with ",rate=200MB/s" and
            ",size=100GB". By default $TMPDIR or /var/tmp, once the state outgrows `memory`.
        moments: "fp32", or "bf16" or "int8" for less traffic.

    The other arguments are PyTorch's, of which `foreach` and `fused` make no difference.
    Parameters are fp32 or bf16, on any device. bf16 ones get exact fp32 master weights.
    """

    state: dict[Any, dict[str, Any]]
    places_own_state = True  # So `parallelize` need not check whose state it has loaded.

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        memory: int | str | None = None,
        offload: Place | Sequence[Place] | None = None,
        moments: str = _engine.defaults["moments"],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"amsgrad": amsgrad, "maximize": maximize}
        checks.check_settings(
            defaults | {"capturable": capturable, "differentiable": differentiable}
        )
        super().__init__(params, defaults)
        self._open(memory, offload, moments)
        for group in self.param_groups:
            # `ZeroRedundancyOptimizer` saves it with its groups, and `torch.load` refuses a `Path`.
            if group.get("offload") is not None:
                group["offload"] = self._storage.paths

    @property
    def bytes_read(self) -> int:
        """From the offload paths, so far."""
        with self._storage.engine() as engine:
            return engine.traffic()[0]

    @property
    def bytes_written(self) -> int:
        """To the offload paths, so far."""
        with self._storage.engine() as engine:
            return engine.traffic()[1]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            checks.check_settings(param_group)
            for name, parameter in self._named_in(len(self.param_groups) - 1):
                if parameter.requires_grad:
                    checks.check_dtype(parameter, name)
        except OptimizerMisuse:
            self.param_groups.pop()
            raise

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, and returns what `closure` does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update()
        return loss

    def state_dict(self) -> StateDict:
        """A copy of the state in PyTorch's layout, whose tensors lie in a file."""

        def take_assigned(_: AdamW) -> None:
            self._take_assigned()

        def add_moments(_: AdamW, saved: StateDict) -> None:
            parameters = [parameter for _, parameter in self._named()]
            saving.add_moments(saved, parameters, self._storage)

        # As hooks, so that the user's may change the state before, and get all of it after.
        with (
            self._storage.engine(),
            self.register_state_dict_pre_hook(take_assigned),
            self.register_state_dict_post_hook(add_moments, prepend=True),
        ):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes a state of this class or of `torch.optim.AdamW`."""
        if not isinstance(state_dict, dict):
            raise OptimizerMisuse(
                f"`load_state_dict` takes a dict, not {type(state_dict).__name__}. Read a file "
                "with `torch.load` first."
            )

        def take_moments(_: AdamW, saved: StateDict) -> StateDict:
            return loading.take_moments(saved, self.param_groups, self._named(), self._storage)

        def show_moments(_: AdamW) -> None:
            loaded = {key: entries.Entry(entry) for key, entry in self.state.items()}
            self.state = defaultdict(entries.Entry, loaded)
            for parameter in self._storage.slots:
                entries.show_stored(self.state[parameter], parameter, self._storage)

        with (
            self._storage.engine(),
            self.register_load_state_dict_pre_hook(take_moments),
            self.register_load_state_dict_post_hook(show_moments, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "state": {},
            "_copied": (self._storage.options, self.state_dict()),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Serves pickles and copies, and the base class's `load_state_dict` too."""
        copied = state.pop("_copied", None)
        super().__setstate__(state)
        if copied is not None:
            options, saved = copied
            self._open(*options)
            self.load_state_dict(saved)

    def _open(self, memory: object, offload: object, moments: object) -> None:
        self._storage = Storage(memory, offload, moments)
        self.state = defaultdict(entries.Entry)
        load_hook.load_beside(self._storage)

    def _named_in(self, index: int) -> list[tuple[str, torch.Tensor]]:
        """A group's parameters, with their names for messages."""
        parameters = self.param_groups[index]["params"]
        names = self.param_groups[index].get("param_names", ())
        if len(names) != len(parameters):
            names = [f"parameter {place} of group {index}" for place in range(len(parameters))]
        return list(zip(names, parameters, strict=True))

    def _named(self) -> list[tuple[str, torch.Tensor]]:
        return [pair for index in range(len(self.param_groups)) for pair in self._named_in(index)]

    def _take_assigned(self) -> None:
        for name, parameter in self._named():
            if entries.has_state(self.state.get(parameter)):
                entries.take_assigned(self.state[parameter], parameter, name, self._storage)
                loading.steps_in(self.state[parameter], name)

    def _update(self) -> None:
        self._take_assigned()
        # Keyed by parameter, so that one which is listed twice is updated once.
        settings: dict[torch.Tensor, tuple[int, int, Any]] = {}
        forms = {}
        place = 0
        for index, group in enumerate(self.param_groups):
            checks.check_supported(group)
            numbers = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
            numbers = tuple(map(float, (*numbers, -1 if group.get("maximize") else 1)))
            for name, parameter in self._named_in(index):
                place += 1
                if parameter.grad is not None:
                    checks.check_updatable(parameter, name)
                    forms[parameter] = Form.of(parameter, self._storage.moments, name)
                    step = self._steps_taken(parameter, forms[parameter], name) + 1
                    # Its place seeds the rounding of small moments, the same after a resume.
                    settings[parameter] = step, place, numbers
        pairs = [(tensors.local(each), tensors.local_gradient(each)) for each in settings]

        fresh = {p: form for p, form in forms.items() if not entries.has_state(self.state.get(p))}
        with self._storage.engine() as engine:
            stager = tensors.Stager(pairs, engine.staging_values())
            self._storage.make_slots(fresh)
            slots = self._storage.slots
            steps = [
                (slots[p].number, tensors.capsules_if_at_hand(*pair), p in fresh, *own)
                for (p, own), pair in zip(settings.items(), pairs, strict=True)
            ]
            torch.autograd.graph.increment_version(list(settings))
            engine.step(steps, stager, update_threads())
            for parameter, (step, _, _) in settings.items():
                entry = self.state.setdefault(parameter, entries.Entry())
                entry["step"] = saving.step_count(step)
                if parameter in fresh:
                    entries.show_stored(entry, parameter, self._storage)

    def _steps_taken(self, parameter: torch.Tensor, form: Form, name: str) -> int:
        """As in PyTorch, a parameter starts afresh once its entry of `state` is deleted."""
        if not entries.has_state(self.state.get(parameter)):
            return 0
        if self._storage.slots[parameter].form != form:
            raise OptimizerMisuse(
                f"{name} was replaced, resized or converted since its last step. To start its "
                "state afresh, `del optimizer.state[parameter]`."
            )
        return loading.steps_in(self.state[parameter], name)
