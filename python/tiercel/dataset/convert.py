"""Data files to a token file."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from tiercel import _engine
from tiercel.dataset import arrow_rows, json_rows, parquet_rows, plain_text, sheet_rows, table_rows
from tiercel.dataset.columns import Columns
from tiercel.dataset.documents import Documents
from tiercel.dataset.fields import record_of
from tiercel.dataset.notes import Notes
from tiercel.dataset.prepared import open_prepared
from tiercel.dataset.records import Broken, Unsupported
from tiercel.dataset.rows import Reading, Row
from tiercel.dataset.sources import Source, format_of
from tiercel.errors import UserError
from tiercel.files.hub import ModelSource
from tiercel.memory import needs
from tiercel.memory.budget import Budget
from tiercel.options.data import DEFAULT_TURNS, DataOptions
from tiercel.reporting.reporter import Reporter

READERS: dict[str | None, Callable[[Path, Reading], Iterator[Row]]] = {
    "text": plain_text.read_rows,
    "json": json_rows.read_rows,
    "table": table_rows.read_rows,
    "parquet": parquet_rows.read_rows,
    "arrow": arrow_rows.read_rows,
    "workbook": sheet_rows.read_rows,
}
WARNINGS_OF_A_KIND = 5


class Conversion:
    def __init__(
        self,
        model: ModelSource,
        options: DataOptions,
        target: Path,
        budget: Budget,
        reporter: Reporter,
    ) -> None:
        self._model = model
        self._options = options
        self._reporter = reporter
        self._budget = budget
        self._ram_folder = target.parent if _engine.is_in_ram(target) else None
        self._writer = _engine.TokenFileWriter(target)
        self._columns = Columns(options.columns or {})
        self._reading = Reading(
            self._columns,
            budget,
            target.parent,
            skips_broken=bool(options.skip_broken),
            drops_media="media" in (options.drop or ()),
            reached=self._reached,
        )
        self._notes = Notes(
            template_arguments=options.template_arg or {},
            train_on=options.train_on or DEFAULT_TURNS,
            columns=options.columns or {},
        )
        self._documents = Documents(
            model, options, self._writer, self._notes, budget, self._warn, self._columns.note_unread
        )
        self._warned: dict[str, int] = {}
        self._done_bytes = 0
        self._total_bytes = 1

    def write(self, sources: list[Source]) -> None:
        files = (file for source in sources for file in source.files.names)
        self._total_bytes = max(sum(map(_size_of, files)), 1)
        with closing(self._documents):
            for source in sources:
                for file in source.files:
                    (self._add_prepared if format_of(file) == "prepared" else self._add_file)(file)
                    self._done_bytes += _size_of(file)
                    self._reached(0)
                if source.weight is not None:
                    self._documents.drain()
                    self._writer.end_part(source.weight)
            self._documents.drain()
        self._notes.unused_columns = self._columns.unused
        self._notes.unread = list(dict.fromkeys([*self._notes.unread, *self._columns.unread]))
        self._budget.admit(needs.file_names(len(self._notes.files), self._notes.files.size))
        if self._writer.finish(self._notes.dump()).tokens == 0:
            is_one = len(sources) == len(sources[0].files) == 1
            which = sources[0].files.first if is_one else "every data file"
            state = "has only broken records" if self._notes.skipped else "is empty"
            raise UserError(f"{which} {state}. Add records to it.")

    def _add_file(self, file: Path) -> None:
        self._notes.files.append(file)
        records = 0
        for place, row in READERS[format_of(file)](file, self._reading):
            records += 1
            try:
                if isinstance(row, Broken):
                    raise row
                if isinstance(row, dict):
                    self._documents.add(record_of(row, self._columns, self._options), place)
                else:
                    self._documents.add(row, place)
            except Unsupported as unsupported:
                raise UserError(f"{place}: {unsupported}") from None
            except Broken as broken:
                if not self._options.skip_broken:
                    raise UserError(
                        f"{place}: {broken} --skip-broken leaves such records out."
                    ) from None
                self._notes.skipped += 1
                self._warn(f"skipped {place}: {broken}", "skipped", WARNINGS_OF_A_KIND)
            del row  # Before the next is read.
        if records == 0 or (file.is_file() and file.stat().st_size == 0):
            self._warn(f"{file} is empty.", "empty", WARNINGS_OF_A_KIND)

    def _add_prepared(self, path: Path) -> None:
        size = path.stat().st_size

        def progress(share: float) -> None:
            self._reached(int(share * size))

        file, notes = open_prepared(path, self._model, self._documents.vocabulary_digest, progress)
        if file.header.parts > 1:
            raise UserError(
                f"{path} was prepared with --mix, whose weights would be lost beside other DATA. "
                "Give it alone, or prepare all the data together."
            )
        self._documents.drain()
        self._writer.append_documents(file, len(self._notes.files), progress)
        self._documents.note_template(notes.template)
        self._notes.absorb(notes)

    def _reached(self, file_bytes: int) -> None:
        if self._ram_folder is not None:
            self._budget.admit(needs.ram_file(needs.TOKEN_FILE_GROWTH_BYTES, self._ram_folder))
        share = (self._done_bytes + file_bytes) / self._total_bytes
        self._reporter.progress("reading data", min(share, 1))

    def _warn(self, message: str, kind: str = "", most: int = 1) -> None:
        count = self._warned[kind or message] = self._warned.get(kind or message, 0) + 1
        if count <= most:
            self._notes.warnings.append(message)
            self._reporter.warning(message)


def _size_of(file: str | Path) -> int:
    return os.path.getsize(file) if os.path.isfile(file) else 0
