"""From the names that the user gave to files, and their formats."""

import glob
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from tiercel.dataset.packed import PackedNames, PackedPaths
from tiercel.errors import UserError
from tiercel.reporting.reporter import counted

Names = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

PREPARED_NAME = "data.tokens"
FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".markdown": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".xlsx": "workbook",
    ".tokens": "prepared",
}
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
KNOWN = ".txt, .md, .jsonl, .json, .csv, .tsv, .xlsx, .parquet or .arrow, perhaps with .gz or .zst"
# Documents, tables and archives, which whoever names their folder means to train on.
UNREADABLE = re.compile(
    r"\.(pdf|docx?|odt|rtf|pages|epub|pptx?|html?|xml|rst|tex|adoc|ipynb|eml|mbox|srt|vtt"
    r"|xls[mb]?|ods|numbers|jsonlines|jsonc|json5|feather|orc|avro|pkl|pickle|db|sqlite3?"
    r"|zip|tar|tgz|7z|rar|bz2|xz|lz4)"
)
# A subfolder with one of these is the output of a run, and no part of the data around it.
OUTPUT_MARKS = {
    PREPARED_NAME,
    "audit-records.jsonl",
    "metrics.jsonl",
    "model.safetensors",
    "tokenizer.json",
}
HIDDEN = (".", "~$")  # The second is Excel's lock on a workbook that is open.
# In a folder that `save_to_disk` wrote, `map` and `filter` leave further copies of the records.
SAVED_DATASET_MARKS = {"state.json", "dataset_info.json"}
CACHED = re.compile(r"cache-.*\.arrow|tmp|dataset_info\.json")
ABOUT_RECORDS = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)\.", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """One DATA argument."""

    name: str
    files: PackedPaths
    weight: float | None = None
    warnings: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    """Which of its files were chosen, and why."""
    is_secondary: bool = False
    """Whether it stands beside the main data, for which the options may be meant."""


def extension_of(file: str | Path) -> str:
    """That of the content, if the file is compressed."""
    stem, suffix = os.path.splitext(os.fspath(file).lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSED else suffix


def format_of(file: str | Path) -> str | None:
    return FORMATS.get(extension_of(file))


def list_sources(data: Names, weights: Sequence[float] | None = None) -> list[Source]:
    """With the files of every split. Refuses what can be refused without reading."""
    names = [data] if isinstance(data, str | os.PathLike) else list(data)
    if not names:
        raise UserError(f"there is no data. Name a folder, or files that end in {KNOWN}.")
    if weights is not None and len(weights) != len(names):
        raise UserError(
            f"--mix needs one weight for each of the {len(names)} DATA, and has {len(weights)}. "
            "Put a pattern in quotes, so that its files count as one."
        )
    return [
        _source(os.path.expanduser(name), weights[index] if weights else None)
        for index, name in enumerate(names)
    ]


def _source(name: str, weight: float | None) -> Source:
    if os.path.exists(name) and not os.path.isdir(name):
        if format_of(Path(name)) is None:
            raise UserError(
                f"{name} is in no format that Tiercel reads. Give files that end in {KNOWN}."
            )
        return Source(name, PackedPaths([Path(name)]), weight)
    matches = [name] if os.path.isdir(name) else sorted(glob.glob(name, recursive=True))
    if not matches:
        raise UserError(f"there is no file {name}. Check its name.")
    found = PackedNames(_files_of(matches))
    del matches
    has_records = any(format_of(file) not in (None, "text") for file in found)

    def is_taken(file: str) -> bool:
        return bool(format_of(file)) and not (has_records and _is_about_records(file))

    if not (files := PackedPaths(file for file in found if is_taken(file))):
        raise UserError(f"{name} has no data. Give files that end in {KNOWN}.")
    _check_nothing_is_missed(name, found, files)
    others = PackedNames(
        file
        for file in found
        if not is_taken(file) and os.path.basename(file) != "dataset_dict.json"
    )
    if not others:
        return Source(name, files, weight)
    example = min(map(Path, others))
    warning = f"{name}: left out {len(others)} of {len(found)} files, such as {example}."
    return Source(name, files, weight, (warning,))


def _is_about_records(file: str) -> bool:
    return bool(ABOUT_RECORDS.match(os.path.basename(file)))


def _check_nothing_is_missed(name: str, found: PackedNames, files: PackedPaths) -> None:
    """But manual.pdf beside manual.txt is what that was made from, and so is manual.zip."""
    has_only_readme = all(map(_is_about_records, files.names))
    missed = PackedPaths(
        file
        for file in found
        if not format_of(file)
        and (has_only_readme or UNREADABLE.fullmatch(extension_of(file)))
        and not _is_about_records(f"{file}.")
    )
    if unconverted := {hash(_without_extensions(file)) for file in missed}:
        for file in files:
            unconverted -= {hash(_without_extensions(path)) for path in (file, *file.parents)}
    if unconverted:
        missed = PackedPaths(f for f in missed if hash(_without_extensions(f)) in unconverted)
        suffixes = sorted({file.suffix for file in files})
        patterns = [os.path.join(glob.escape(name), "**", f"*{suffix}") for suffix in suffixes]
        raise UserError(
            f"{name} has {counted(len(missed), 'file')} in no format that Tiercel reads, such as "
            f"{missed.first}. Convert such files to {KNOWN}. To train without them, name the "
            f"others, as in {shlex.join(patterns if os.path.isdir(name) else [str(files.first)])}."
        )


def _without_extensions(path: Path) -> Path:
    return path.parent / Path(path.stem if path.suffix.lower() in COMPRESSED else path.name).stem


def _files_of(matches: list[str]) -> Iterator[Path]:
    """Each once, though a pattern may match a folder and what is in it."""
    files = (file for match in matches for file in _files_in(Path(match)))
    if len(matches) == 1 or not any(map(os.path.isdir, matches)):
        yield from (file for file, _ in groupby(files))
        return
    seen = set()
    for file in files:
        if (key := os.fspath(file)) not in seen:
            seen.add(key)
            yield file


def _files_in(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    if (path / PREPARED_NAME).is_file():
        yield path / PREPARED_NAME
        return
    visited = set()
    for folder, subfolders, names in os.walk(path, onerror=_refuse_folder, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited or (Path(folder) != path and OUTPUT_MARKS.intersection(names)):
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__")))
        if all(mark in names for mark in SAVED_DATASET_MARKS):
            names[:] = [name for name in names if name != "state.json" and not CACHED.match(name)]
        names.sort()
        yield from (Path(folder, name) for name in names if not name.startswith(HIDDEN))


def _refuse_folder(error: OSError) -> None:
    raise UserError(f"cannot read {error.filename}: {error.strerror}. Check its permissions.")
