"""Before a command writes: it finishes saves that were cut off, and spares the user's files.

The rule for what may be replaced is the engine's `OutputFiles`. This adds what only Python knows.
"""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from tiercel import _engine
from tiercel.charts import loss_chart
from tiercel.console.display import PlainDisplay
from tiercel.files import canary_lists

_config_file: ContextVar[object] = ContextVar("config_file", default=None)


def finish_save(folder: Path) -> Path:
    """Call it before reading anything of a model's folder, which it returns."""
    _engine.finish_save_in(folder, PlainDisplay().say)
    return folder


def finish_output_save(out: Path, overwrites: bool) -> None:
    """For a command that will save a model. It refuses to repeat one that worked in place."""
    _engine.finish_output_save(out, overwrites, PlainDisplay().say)
    canary_lists.require_none_in(out)


@contextmanager
def configured_by(file: object) -> Iterator[None]:
    """Counts `--config` among the inputs."""
    token = _config_file.set(file)
    try:
        yield
    finally:
        _config_file.reset(token)


def spare(files: _engine.OutputFiles, inputs: Iterable[object]) -> None:
    """Whatever among `inputs` is no file's name, such as an unset option, is passed over."""
    for each in itertools.chain(inputs, [_config_file.get()]):
        if isinstance(each, str | os.PathLike) and os.path.exists(name := os.path.expanduser(each)):
            files.spare(Path(name))


def check(
    openings: Mapping[Path, str], option: str, inputs: Iterable[object], overwrite: bool | None
) -> None:
    """`openings` says how Tiercel's own files begin. `overwrite` is None where it is no option."""
    files = _engine.OutputFiles()
    for path, opening in openings.items():
        files.add(path, option, opening)
    spare(files, inputs)
    files.require_replaceable(overwrite)


def check_run(options: dict[str, object], out: Path, ranks: int, inputs: Iterable[object]) -> None:
    """The engine's checks before `train`, with the chart and the inputs that it does not know."""
    # Inputs come first, since no --overwrite that a later refusal advises would help them.
    if files := _engine.outputs_of_run(options, ranks):
        files.add(out / "loss.svg", "--out", loss_chart.OPENING)
        spare(files, inputs)
    _engine.check_training(options, ranks)
    if files:
        files.require_replaceable(bool(options.get("overwrite")))
