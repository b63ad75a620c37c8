"""Random numbers that some ranks share and others do not, whatever the user has seeded."""

import torch


class RandomStream:
    """Stands in for PyTorch's generators from `begin` to `end`.

    Its seed is drawn from them, so a recomputation that restores them repeats it. If nothing is
    drawn in between, they end as they were.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._untouched = generator_states(self._device)
        self.seed = int(torch.randint(2**50, (), device="cpu"))
        self._advanced = self._fresh = generator_states(self._device)

    def begin(self, seed: int, variant: int) -> None:
        mixed = hash((seed, variant)) % 2**63
        generators = [torch.Generator(each).manual_seed(mixed) for each in ("cpu", self._device)]
        set_generator_states(self._device, [each.get_state() for each in generators])
        self._fresh = generator_states(self._device)

    def end(self) -> None:
        unused = all(map(torch.equal, generator_states(self._device), self._fresh))
        set_generator_states(self._device, self._untouched if unused else self._advanced)


def generator_states(device: torch.device) -> list[torch.Tensor]:
    """The CPU's, and then the device's own."""
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def set_generator_states(device: torch.device, states: list[torch.Tensor]) -> None:
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[1], device)
