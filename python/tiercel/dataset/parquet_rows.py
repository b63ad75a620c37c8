"""Parquet, a few rows at a time and only the columns that are used."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tiercel.dataset.arrow_tables import Table, explaining_damage, opened, wanted_columns
from tiercel.dataset.parquet_layout import Footer, Slice
from tiercel.dataset.rows import Reading, Row
from tiercel.memory import needs
from tiercel.memory.needs import MIB, Need


def read_rows(path: Path, reading: Reading) -> Iterator[Row]:
    with opened(path, reading, "Parquet") as content:
        from pyarrow import parquet

        footer = read_footer(content, path, reading)
        table, file_bytes = None, path.stat().st_size
        for some in footer.slices:
            reading.budget.admit(need_of(footer, some, path))
            about = parquet.read_metadata(io.BytesIO(footer.with_only(some)))
            file = parquet.ParquetFile(content, metadata=about, buffer_size=MIB, pre_buffer=False)
            table = table or Table(path, file.schema_arrow, reading)
            for group in range(some.groups):
                rows = some.pages.batch_rows
                for batch in file.iter_batches(rows, [group], table.columns, use_threads=False):
                    yield from table.rows(batch)
                    reading.reached(file_bytes * table.rows_read // max(footer.rows, 1))
                    del batch  # Before the next is read.


def read_footer(content: IO[bytes], path: Path, reading: Reading) -> Footer:
    with explaining_damage(path, "Parquet", ValueError):
        return Footer(content, lambda names: wanted_columns(names, path, reading))


def need_of(footer: Footer, some: Slice, path: Path) -> Need:
    pages = some.pages
    return needs.parquet_pages(
        footer.size_with_only(some), pages.page_bytes, pages.batch_bytes, path
    )
