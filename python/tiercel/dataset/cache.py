"""Keeps token files, under a hash of everything that they were made from.

A run works on its own copy, so entries can be removed at any time, by anyone.
"""

import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tiercel import _engine, decoding
from tiercel.budget import MIB
from tiercel.dataset.sources import Source
from tiercel.dataset.template_source import date_for, find_templates
from tiercel.errors import UserError
from tiercel.hub import ModelSource
from tiercel.options.data import DataOptions

MOST_BYTES = 16 << 30
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
Progress = Callable[[float], None]


def private_folder() -> Path | None:
    """The cache's folder, unless there is none that is this user's alone."""
    if (root := _engine.cache_folder()) is None:
        return None
    folder = root / "data"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.stat().st_uid != os.geteuid():
            return None
        folder.chmod(0o700)
    except OSError:
        return None
    return folder


class CacheEntry:
    def __init__(self, path: Path, inputs: list[Path], stamps: list[tuple[int, ...]]) -> None:
        self._path = path
        self._inputs = inputs
        self._stamps = stamps

    def restore(self, target: Path, progress: Progress) -> bool:
        try:
            shutil.copyfile(self._path, target)
            _engine.TokenFile(target).verify(progress)
            os.utime(self._path)
        except (OSError, UserError):
            return False
        return True

    def store(self, tokens: Path) -> None:
        """Does nothing if there is little room, or if the data changed while it was read."""
        folder = self._path.parent
        with suppress(OSError):
            size = tokens.stat().st_size
            if size > MOST_BYTES or self._stamps != list(map(_stamp, self._inputs)):
                return
            _make_room(folder, MOST_BYTES - size)
            if shutil.disk_usage(folder).free < 4 * size:
                return
            descriptor, name = tempfile.mkstemp(suffix=".tokens", dir=folder)
            os.close(descriptor)
            try:
                shutil.copyfile(tokens, name)
                os.replace(name, self._path)
            finally:
                Path(name).unlink(missing_ok=True)


def find_entry(
    sources: list[Source], model: ModelSource, options: DataOptions, progress: Progress
) -> CacheEntry | None:
    """None where there is no cache, or where a file is a pipe and can be read only once."""
    if options.no_cache or (folder := private_folder()) is None:
        return None
    settings = [
        model.folder / "config.json",
        *(model.tokenizer_folder / n for n in TOKENIZER_FILES),
    ]
    settings = [file for file in settings if file.exists()]
    templates = find_templates(model.tokenizer_folder, options.chat_template)
    recipe = [
        _engine.version,
        [(list(map(str, source.files)), source.weight) for source in sources],
        [templates, date_for(templates, options), options.joins_pairs, options.drop],
        [options.template_arg, options.columns, options.train_on, options.skip_broken],
        [file.name for file in settings],
    ]
    inputs = [file for source in sources for file in source.files] + settings
    inputs += sorted(Path(__file__).parent.glob("*.py"))  # Another reader may read otherwise.
    inputs.append(Path(decoding.__file__))
    try:
        stamps = list(map(_stamp, inputs))
        if not all(stat.S_ISREG(stamp[0]) for stamp in stamps):
            return None
        key = _digest(json.dumps(recipe), inputs, progress)
    except OSError:
        return None  # The reader will say what is wrong with the file.
    return CacheEntry(folder / f"{key}.tokens", inputs, stamps)


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(recipe: str, files: list[Path], progress: Progress) -> str:
    """Of the contents, since times and sizes miss some edits. It is far quicker than tokenizing."""
    sizes = [file.stat().st_size for file in files]
    digest = hashlib.sha256(f"{recipe}{sizes}".encode())
    done, total = 0, sum(sizes)
    for file in files:
        with file.open("rb") as stream:
            while block := stream.read(MIB // 4):
                digest.update(block)
                done += len(block)
                progress(min(done / total, 1))
    return digest.hexdigest()


def _make_room(folder: Path, allowed_bytes: int) -> None:
    """Removes the entries that were used longest ago."""
    entries = [(path.stat(), path) for path in folder.glob("*.tokens")]
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        allowed_bytes -= status.st_size
        if allowed_bytes < 0:
            path.unlink(missing_ok=True)
