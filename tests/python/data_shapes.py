"""Seeded data files of awkward shapes, for checks of memory."""

import csv
import gzip
import json

import pyarrow as pa
from pyarrow import ipc, parquet

from tiny import PROSE, VOCABULARY

ASCII = PROSE.encode("ascii", "ignore").decode()
FORMATS = ("jsonl", "jsonl.gz", "json", "csv", "parquet", "arrow")


def text_of(chars, mark=""):
    return (ASCII * (chars // len(ASCII) + 1))[:chars] + mark


def record_of(kind, chars, mark=""):
    """`mark` is one more character, which may widen the whole string."""
    if kind == "ids":
        return {"input_ids": [300 + n % (VOCABULARY - 300) for n in range(chars // 5 + 2)]}
    if kind == "unread":
        return {"text": "A few words.", "notes": text_of(chars, mark)}
    if kind == "spaces":
        return {"text": "A few" + " " * (chars // 16) + "words."}
    if kind == "pair":
        return {"prompt": "Say it.", "completion": text_of(chars, mark)}
    if kind == "chat":
        turns = {"user": "Say it.", "assistant": text_of(chars, mark)}
        return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}
    return {"text": text_of(chars, mark)}


def write_as(file, records, **options):
    """In the format that its name says."""
    if file.suffix == ".csv":
        with file.open("w") as stream:
            writer = csv.writer(stream)
            writer.writerow(records[0])
            for record in records:
                writer.writerow(v if isinstance(v, str) else json.dumps(v) for v in record.values())
    elif file.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(records), file, **options)
    elif file.suffix == ".arrow":
        table = pa.Table.from_pylist(records)
        with ipc.new_file(file, table.schema, options=ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, max_chunksize=4)
    elif file.suffix == ".json":
        file.write_text(json.dumps(records, **options))
    else:
        lines = "".join(json.dumps(record, **options) + "\n" for record in records).encode()
        file.write_bytes(gzip.compress(lines, 1) if file.suffix == ".gz" else lines)
    return file
