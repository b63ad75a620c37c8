"""Parquet, a few rows at a time and only the columns that are used."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiercel.budget import MIB
from tiercel.dataset.arrow_tables import BATCH_BYTES, MOST_BATCH_ROWS, Table, opened
from tiercel.dataset.rows import Reading, Row

ROWS_PER_PAGE = 1024
"""Writers look at a page's size only after this many values, so long texts make large pages."""


def read_rows(path: Path, reading: Reading) -> Iterator[Row]:
    with opened(path, reading, "Parquet") as content:
        from pyarrow import parquet

        file = parquet.ParquetFile(content, buffer_size=MIB, pre_buffer=False)
        table = Table(path, file.schema_arrow, reading)
        file_bytes = path.stat().st_size
        for group in range(file.num_row_groups):
            about = file.metadata.row_group(group)
            group_bytes = _bytes_of(about, table.columns)
            row_bytes = group_bytes // max(about.num_rows, 1) + 1
            page_bytes = min(group_bytes, ROWS_PER_PAGE * row_bytes)
            reading.budget.require(3 * page_bytes, f"a page of {path}")
            rows = min(max(BATCH_BYTES // row_bytes, 1), MOST_BATCH_ROWS)
            for batch in file.iter_batches(rows, [group], table.columns, use_threads=False):
                yield from table.rows(batch)
                reading.reached(file_bytes * table.rows_read // max(file.metadata.num_rows, 1))


def _bytes_of(group: Any, columns: list[str]) -> int:
    starts = tuple(f"{name}." for name in columns)
    chunks = map(group.column, range(group.num_columns))
    return sum(
        c.total_uncompressed_size for c in chunks if f"{c.path_in_schema}.".startswith(starts)
    )
