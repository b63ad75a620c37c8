"""The token file of a run: a prepared set as it is, a copy from the cache, or a new one."""

import gc
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tiercel import _engine
from tiercel.dataset.model_files import model_files
from tiercel.dataset.notes import Notes
from tiercel.dataset.prepared import check_options, open_prepared
from tiercel.dataset.sources import Source, format_of
from tiercel.dataset.tokenizer import ModelTokenizer
from tiercel.errors import RunError, UserError
from tiercel.files import scratch
from tiercel.files.hub import ModelSource
from tiercel.memory import needs
from tiercel.memory.budget import Budget
from tiercel.memory.needs import Need
from tiercel.options.data import DataOptions, Template
from tiercel.reporting.reporter import Reporter, counted

UNREAD_SHOWN = 12
SHORT_NAME_BYTES = 12
"""Such as "a/1.txt", in a list of JSON."""


@dataclass(frozen=True)
class Tokens:
    path: Path
    notes: Notes
    model: ModelSource
    chosen_template: Template | None

    def model_files(self) -> dict[str, str]:
        """The texts, by file name, that a model trained on these tokens gets for its own."""
        return model_files(self.model, self.notes, self.chosen_template)


@contextmanager
def token_file(
    sources: list[Source],
    model: ModelSource,
    options: DataOptions,
    budget: Budget,
    reporter: Reporter,
    folder: Path | None = None,
    label: str = "Data",
) -> Iterator[Tokens]:
    """A file made for the run lies in `folder` or `token_folder()`, and goes at the end."""
    for source in sources:
        for warning in source.warnings:
            reporter.warning(warning)
        for remark in source.remarks:
            reporter.display.say(f"Files    {remark}")
    path, count = sources[0].files.first, sum(len(source.files) for source in sources)
    budget.admit(need_of_names(sources))
    with ExitStack() as cleanup:
        try:
            if count == 1 and format_of(path) == "prepared":
                _check_prepared(path, model, options, budget, reporter)
                origin = ", prepared"
            else:
                path = cleanup.enter_context(scratch.token_file(folder or token_folder()))
                budget.count_file(path)
                was_cached = _fill(path, sources, model, options, budget, reporter)
                origin = ", from the cache" if was_cached else ""
                if not any(source.is_secondary for source in sources):
                    _check_columns_used(path, sources)
        finally:
            reporter.display.show(None)
        gc.collect()  # The tokenizer's memory is the engine's from here on.
        _engine.return_free_memory()
        notes = _announce(path, reporter, label, origin)
        yield Tokens(path, notes, model, options.chat_template)


def token_folder(out: Path | None = None) -> Path:
    """A run's `out`, or else the cache's folder, or a folder on a disk if those are in RAM."""
    from tiercel.dataset.cache import private_folder

    return _engine.folder_on_disk(out or private_folder() or Path(tempfile.gettempdir()))


def need_of_names(sources: Sequence[Source]) -> Need:
    """Those of the files, and those that prepared sets list."""
    files = (file for source in sources for file in source.files.names)
    prepared = (Path(file) for file in files if format_of(file) == "prepared")
    listed_bytes = sum(_engine.TokenFile(file).header.notes_bytes for file in prepared)
    return needs.file_names(
        sum(len(source.files) for source in sources) + listed_bytes // SHORT_NAME_BYTES,
        sum(source.files.names.size for source in sources) + listed_bytes,
    )


def _check_prepared(
    path: Path, model: ModelSource, options: DataOptions, budget: Budget, reporter: Reporter
) -> None:
    _, notes = open_prepared(
        path,
        model,
        lambda: ModelTokenizer(model, budget).digest,
        partial(reporter.progress, "checking data"),
    )
    check_options(path, notes, model, options)


def _fill(
    path: Path,
    sources: list[Source],
    model: ModelSource,
    options: DataOptions,
    budget: Budget,
    reporter: Reporter,
) -> bool:
    """Returns whether the cache had the tokens."""
    from tiercel.dataset.cache import find_entry
    from tiercel.dataset.convert import Conversion

    checking = partial(reporter.progress, "checking data")
    entry = find_entry(sources, model, options, checking)
    if entry and _engine.is_in_ram(path):
        budget.admit(needs.ram_file(entry.size(), path.parent))
    if entry and entry.restore(path, checking):
        for warning in Notes.of(_engine.TokenFile(path), path).warnings:
            reporter.warning(warning)
        return True
    try:
        Conversion(model, options, path, budget, reporter).write(sources)
    except RunError as error:
        raise UserError(f"{error}. Free some space there, or choose another --out.") from None
    if entry:
        entry.store(path)
    return False


def _check_columns_used(path: Path, sources: list[Source]) -> None:
    """Or else a slip in a name would have the run learn whatever else the records hold."""
    notes = Notes.of(_engine.TokenFile(path), path)
    for field in notes.unused_columns:
        others = f" Not read are {describe_unread(notes.unread)}." if notes.unread else ""
        raise UserError(
            f"--columns {field}={notes.columns[field]} fits no record of "
            f"{', '.join(source.name for source in sources[:3])}: none has that column beside the "
            f"other fields of its kind.{others} Mend the name, or leave it out."
        )


def describe_unread(names: list[str]) -> str:
    more = len(names) - UNREAD_SHOWN
    return ", ".join(map(repr, names[:UNREAD_SHOWN])) + (f" and {more} more" if more > 0 else "")


def _announce(path: Path, reporter: Reporter, label: str, origin: str) -> Notes:
    file = _engine.TokenFile(path)
    notes = Notes.of(file, path)
    if notes.skipped:
        reporter.warning(f"skipped {counted(notes.skipped, 'broken record')} in all.")
    reporter.display.say(
        f"{label:<8} {counted(file.records, 'record')}, "
        f"{counted(file.header.tokens, 'token')}{origin}"
    )
    if notes.unread:
        reporter.display.say(f"Not read {describe_unread(notes.unread)}")
    return notes
