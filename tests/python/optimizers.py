"""Parameters with seeded gradients, for holding `tiercel.torch.AdamW` against PyTorch's."""

import io
import re
from pathlib import Path

import torch

# Their state is twice the least `memory`. One spans many chunks, and others share one.
SHAPES = [(700, 301), (), (0, 3), (13,), (257, 129), (3, 5, 7), (1,), (64, 300)]


def make_parameters(dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [torch.nn.Parameter(torch.randn(s, generator=generator).to(dtype)) for s in shapes]


def give_gradients(parameters, step, skipping=False):
    """The same for any dtype. With `skipping`, a third get none."""
    generator = torch.Generator().manual_seed(step + 1)
    for index, parameter in enumerate(parameters):
        gradient = torch.randn(parameter.shape, generator=generator).bfloat16().to(parameter)
        parameter.grad = None if skipping and (index + step) % 3 == 0 else gradient


def train(optimizer, steps, skipping=False):
    """Returns the parameters."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for step in steps:
        give_gradients(parameters, step, skipping)
        optimizer.step()
    return parameters


def through_file(state_dict, **options):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


def assert_same_bits(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


class Peak:
    """How far this process's resident memory has risen."""

    def __init__(self):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self._before = self._resident("VmRSS")

    def rise_bytes(self):
        return self._resident("VmHWM") - self._before

    @staticmethod
    def _resident(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])
