"""Keeps the files that a run trains on apart from those that it is measured on."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import groupby
from pathlib import Path
from typing import Protocol

from tiercel.dataset.packed import PackedPaths
from tiercel.dataset.sources import Names, Source, format_of, list_sources
from tiercel.errors import UserError

TRAIN, VALIDATION, TEST = "train", "validation", "test"
SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
SPLIT_WORD = re.compile("|".join(SPLIT_OF_WORD))
WORD = re.compile(r"[^\W\d_]+")


class SplitOptions(Protocol):
    @property
    def mix(self) -> Sequence[float] | None: ...
    @property
    def eval_data(self) -> list[str] | None: ...
    @property
    def holdout(self) -> float | None: ...
    @property
    def eval_every(self) -> int | None: ...


def find_sources(data: Names, weights: Sequence[float] | None = None) -> list[Source]:
    """What is trained on: of a folder or a pattern with several splits, the training split."""
    return [_narrowed(source, [TRAIN]) for source in list_sources(data, weights)]


def find_unseen(data: Names, is_secondary: bool = False) -> list[Source]:
    """What is evaluated on: of several splits, the one for validation, or else the test."""
    sources = (_narrowed(source, [VALIDATION, TEST]) for source in list_sources(data))
    return [replace(source, is_secondary=is_secondary) for source in sources]


def find_splits(data: Names, options: SplitOptions) -> tuple[list[Source], list[Source]]:
    """The sources that a run trains on, and those that it holds out."""
    listed = list_sources(data, options.mix)
    held_out = []
    if options.eval_data:
        held_out = find_unseen(options.eval_data, is_secondary=True)
    elif options.holdout is None:
        for source in listed:
            if len(splits := _splits(source)) > 1 and VALIDATION in splits:
                files = splits[VALIDATION]
                remark = f"{source.name}: the validation split ({_some(files)}) is held out"
                held_out.append(Source(source.name, files, remarks=(remark,), is_secondary=True))
    if options.eval_every is not None and not held_out and not options.holdout:
        raise UserError("--eval-every has no data to evaluate. Add --eval-data or --holdout.")
    sources = [_narrowed(source, [TRAIN]) for source in listed]
    return (_without(sources, held_out) if options.eval_data else sources), held_out


def _narrowed(source: Source, wanted: list[str]) -> Source:
    if len(splits := _splits(source)) == 1:
        return source
    if (kept := next((split for split in wanted if split in splits), None)) is None:
        raise UserError(
            f"{source.name} has a validation and a test split, and none for training. To train on "
            f"one of them, name its files, such as {source.files.first}."
        )
    others = " and ".join(split for split in splits if split != kept)
    remark = f"{source.name}: took the {kept} split ({_some(splits[kept])}), and left out {others}"
    return replace(source, files=splits[kept], remarks=(*source.remarks, remark))


def _splits(source: Source) -> dict[str, PackedPaths]:
    """Files whose names tell no split are for training."""
    folders = (os.path.abspath(f) for f, _ in groupby(map(os.path.dirname, source.files.names)))
    common = reduce(lambda first, second: os.path.commonpath([first, second]), folders)

    def split_of(file: str, by_any_word: bool) -> str | None:
        path = os.path.abspath(file).removeprefix(common).lstrip("/")
        return _split_of(Path(path), by_any_word) if SPLIT_WORD.search(path.lower()) else None

    has_train = any(split_of(file, by_any_word=True) == TRAIN for file in source.files.names)
    splits: defaultdict[str, PackedPaths] = defaultdict(PackedPaths)
    for file in source.files.names:
        # Among documents, test-plan.txt is one more, unless there is a train-plan.txt too.
        split = split_of(file, by_any_word=has_train or format_of(file) != "text")
        splits[split or TRAIN].names.append(file)
    return dict(splits)


def _split_of(path: Path, by_any_word: bool) -> str | None:
    """The innermost name that tells one decides. A page of Markdown is named for its subject."""
    names = path.parent.parts
    if path.suffix.lower() not in (".md", ".markdown"):
        names += (path.name if by_any_word else path.name.partition(".")[0],)
    for name in reversed(names):
        if (by_any_word or len(WORD.findall(name)) == 1) and (split := split_named(name)):
            return split
    return None


def split_named(name: str) -> str | None:
    told = {SPLIT_OF_WORD.get(word) for word in WORD.findall(name.lower())}
    return next((split for split in (TRAIN, TEST, VALIDATION) if split in told), None)


def _without(sources: list[Source], held_out: list[Source]) -> list[Source]:
    unseen = {_identity(file) for source in held_out for file in source.files}
    if {_identity(source.name) for source in sources} <= {_identity(s.name) for s in held_out} and (
        all(_identity(file) in unseen for source in sources for file in source.files)
    ):
        warning = "--eval-data is the very data that is trained on, so its loss is not held out."
        return [replace(sources[0], warnings=(*sources[0].warnings, warning)), *sources[1:]]
    kept, remarks = [], []
    for source in sources:
        shared = PackedPaths(file for file in source.files.names if _identity(file) in unseen)
        files = PackedPaths(file for file in source.files.names if _identity(file) not in unseen)
        if shared:
            remarks.append(f"--eval-data names {_some(shared)}, which is not trained on")
        if files:
            kept.append(replace(source, files=files))
        elif source.weight is not None or (not kept and source is sources[-1]):
            raise UserError(
                f"--eval-data names all of {source.name}, which leaves none of it to train on. "
                "Give it other files, or hold a share out with --holdout."
            )
    return [replace(kept[0], remarks=(*kept[0].remarks, *remarks)), *kept[1:]]


def _identity(name: str | Path) -> object:
    """The same for every path and link to a file."""
    try:
        status = os.stat(name)
    except OSError:
        return name
    return status.st_dev, status.st_ino


def _some(files: PackedPaths) -> str:
    return f"{files.first}" + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")
