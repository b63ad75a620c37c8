"""The engine's side of one optimizer: its options, its lifetime, and the calls into it."""

import ctypes
import functools
import os
import re
import shutil
import signal
import tempfile
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import torch

from tiercel import _engine
from tiercel.errors import RunError, UserError
from tiercel.options import values
from tiercel.torch.host_share import host_ranks
from tiercel.torch.optimizer import spill, tensors
from tiercel.torch.optimizer.checks import OptimizerFailure, OptimizerMisuse, read_option

Shapes = Mapping[str, tuple[tuple[int, ...], torch.dtype]]

# PyTorch has yet to allocate gradients and activations.
DEFAULT_SHARE_OF_FREE_MEMORY = 0.25
LEAST_DEFAULT_MEMORY_BYTES = 2**20
# Under the usual keys, PyTorch's optimizer would take int8 codes for moments.
CODE_KEYS = {"exp_avg": "exp_avg_codes", "exp_avg_sq": "exp_avg_sq_codes"}
FINGERPRINTS = _engine.StatePart.fingerprints.name
SCALES = _engine.StatePart.scales.name
HELD_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
ENDING_SIGNALS = frozenset((signal.SIGINT, signal.SIGTERM))


def default_folder() -> str:
    """/tmp is often in RAM, and /var/tmp is not."""
    if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return tempfile.gettempdir()


@dataclass(frozen=True)
class Form:
    """What decides a parameter's state on this rank."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    moments: str

    @staticmethod
    def of(parameter: torch.Tensor, moments: str, name: str) -> "Form":
        if _engine.has_moment_scales(moments) and tensors.is_sharded(parameter):
            raise OptimizerMisuse(
                f"{name} is a DTensor, and the blocks of int8 moments cannot be saved as one. "
                'Give `moments="bf16"`.'
            )
        shape = tuple(tensors.local(parameter).shape)
        return Form(
            shape, parameter.dtype, _engine.moments_of_parameter(moments, parameter.dim() <= 1)
        )

    def for_engine(self) -> _engine.OutsideParameter:
        dtype = _engine.StateDType[str(self.dtype).removeprefix("torch.")]
        size = torch.Size(self.shape).numel()
        return _engine.OutsideParameter(size, dtype, self.moments)

    def key_of(self, part: _engine.StatePart) -> str:
        holds_codes = _engine.has_moment_scales(self.moments)
        return CODE_KEYS.get(part.name, part.name) if holds_codes else part.name

    def parts(self) -> Shapes:
        """The shape and the dtype of each tensor of the state, by its key in a state dict."""
        return _parts_of(self)

    def shown_parts(self) -> Shapes:
        """Those in an entry of the state. Fingerprints tell of the weights, and have no shards."""
        return {key: part for key, part in self.parts().items() if key != FINGERPRINTS}


@functools.cache
def _parts_of(form: Form) -> Shapes:
    parameter = form.for_engine()
    # An empty shard must have the keys of the others, for collectives over a state dict.
    one_value = replace(form, shape=()).for_engine()
    parts = {}
    for part in _engine.StatePart:
        if entries_for_one := one_value.entries_of(part):
            shape = form.shape if entries_for_one == 1 else (parameter.entries_of(part),)
            parts[form.key_of(part)] = shape, getattr(torch, parameter.dtype_of(part).name)
    return parts


@dataclass(frozen=True, eq=False)
class Slot:
    """A parameter's place in the engine, from the start of a state until that is replaced."""

    number: int
    form: Form
    assignments: Counter[str] = field(default_factory=Counter)
    """How often each of its tensors was replaced in `optimizer.state`."""

    def run_of(
        self, sources: Mapping[str, torch.Tensor], part: _engine.StatePart, begin: int, end: int
    ) -> object:
        """Some values of a part for the engine, or None if `sources` lacks it."""
        key = self.form.key_of(part)
        if (source := sources.get(key)) is None:
            return None
        run = torch.empty(end - begin, dtype=self.form.parts()[key][1], device="cpu")
        tensors.read_run(source, begin, run)
        spill.done_reading(source.view(-1)[begin:end] if source.is_contiguous() else source)
        return tensors.capsule(run)


class Storage:
    def __init__(self, memory: object, offload: object, moments: object) -> None:
        self.options = memory, offload, moments
        self.moments = read_option("moments", values.one_of(*_engine.choices["moments"]), moments)
        self.slots: dict[torch.Tensor, Slot] = {}
        paths = [] if offload is None else read_option("offload", values.places, offload)
        self.paths = paths
        ranks = host_ranks()
        if memory is None:
            share = DEFAULT_SHARE_OF_FREE_MEMORY * _engine.available_memory_bytes() / ranks
            memory = max(int(share), LEAST_DEFAULT_MEMORY_BYTES)
        memory_bytes = read_option("memory", values.size, memory)

        self._lock = threading.RLock()
        self._process = os.getpid()
        with _errors_in_python_terms():
            self._folders = [name for name in map(_engine.offload_folder, paths) if name]
            self._held = [_engine.OffloadedAdamW(memory_bytes, paths or [default_folder()], ranks)]
        weakref.finalize(self, _close, self._held, self._process, self._lock)  # At exit too.
        if paths:
            with self.engine() as engine:
                engine.open_store()
        self._folders = [os.path.abspath(folder) for folder in self._folders]

    def roomiest_folder(self) -> str:
        """For the files behind a state dict."""
        folders = [folder for folder in self._folders if os.path.isdir(folder)]
        return max(folders, key=lambda name: shutil.disk_usage(name).free, default=default_folder())

    def make_slots(self, forms: Mapping[torch.Tensor, Form]) -> None:
        """For states that begin. A parameter keeps its place in the engine if that still fits."""
        slots = self.slots
        numbers = {p: slots[p].number for p in forms if p in slots and slots[p].form == forms[p]}
        if new := [parameter for parameter in forms if parameter not in numbers]:
            with self.engine() as engine:
                first = engine.add([forms[parameter].for_engine() for parameter in new])
            numbers |= {parameter: first + index for index, parameter in enumerate(new)}
        slots |= {parameter: Slot(numbers[parameter], form) for parameter, form in forms.items()}

    def read(self, slot: Slot, key: str) -> torch.Tensor:
        shape, dtype = slot.form.parts()[key]
        whole = torch.empty(shape, dtype=dtype, device="cpu")

        def take(_: int, part: _engine.StatePart, offset: int, content: bytes) -> None:
            if slot.form.key_of(part) == key:
                ctypes.memmove(whole.data_ptr() + offset, content, len(content))

        with self.engine() as engine:
            engine.inspect([slot.number], take)
        return whole

    def write(self, slot: Slot, sources: Mapping[str, torch.Tensor]) -> None:
        """Parts that are not among the `sources` stay as they are."""
        with self.engine() as engine:
            engine.modify([slot.number], lambda _, *run: slot.run_of(sources, *run))

    @contextmanager
    def engine(self) -> Iterator[_engine.OffloadedAdamW]:
        if os.getpid() != self._process or not self._held:
            raise OptimizerMisuse(
                "this optimizer belongs to another process, or to one that is exiting. Build it in "
                "the process that trains, after any fork."
            )
        engine = self._held[0]
        try:
            with _signals_held() as arrived, self._lock, _errors_in_python_terms():
                # A call may lie within another, which knows of the signals that came before.
                outer = engine.on_pause
                engine.on_pause = functools.partial(_while_paused, engine, arrived, outer)
                try:
                    yield engine
                finally:
                    engine.on_pause = outer
        finally:
            _pass_on_warnings(engine)


def _while_paused(
    engine: _engine.OffloadedAdamW, arrived: list[int], outer: Callable[[], None] | None
) -> None:
    """The store waits up to an hour for a path, and the user has to know, and to have a way out."""
    _pass_on_warnings(engine)
    if not ENDING_SIGNALS.isdisjoint(arrived):
        raise OptimizerFailure("a signal ended the wait for the `offload` paths.")
    if outer is not None:
        outer()


def _pass_on_warnings(engine: _engine.OffloadedAdamW) -> None:
    for message in engine.take_warnings():
        warnings.warn(_in_python_terms(message), RuntimeWarning, stacklevel=4)


def _close(held: list[_engine.OffloadedAdamW], owner: int, lock: "threading.RLock") -> None:
    if os.getpid() != owner:
        # A forked child has none of the store's threads, and the scratch is its parent's.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(held[0]))
    elif lock.acquire(blocking=False):  # At exit, a daemon thread may be in a step.
        engine = held.pop()
        engine.close()
        _pass_on_warnings(engine)  # They name the objects that are left in S3.


def _in_python_terms(message: str) -> str:
    """The engine names options as the command line does."""
    message = message.replace("--storage-timeout", "the limit")
    return re.sub(r"(?<!\S)--(memory|offload)\b", r"`\1`", message)


@contextmanager
def _errors_in_python_terms() -> Iterator[None]:
    try:
        yield
    except (OptimizerMisuse, OptimizerFailure):
        raise
    except UserError as error:
        raise OptimizerMisuse(_in_python_terms(str(error))) from None
    except RunError as error:
        raise OptimizerFailure(_in_python_terms(str(error))) from None


@contextmanager
def _signals_held() -> Iterator[list[int]]:
    """Puts Python's handlers off, so that Ctrl-C or one that saves never meets half a step."""
    arrived: list[int] = []
    try:
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in HELD_SIGNALS:
                    if callable(signal.getsignal(number)):
                        before = signal.signal(number, lambda given, _: arrived.append(given))
                        restore.callback(signal.signal, number, before)
            yield arrived
    finally:
        for arrival in dict.fromkeys(arrived):
            signal.raise_signal(arrival)
