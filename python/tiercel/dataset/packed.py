"""Lists of file names in one block of memory. As objects, each would take 100 to 400 bytes."""

import os
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path


class PackedNames:
    def __init__(self, names: Iterable[str | Path] = ()) -> None:
        self._text = bytearray()
        self._ends = array("Q")
        for name in names:
            self.append(name)

    def append(self, name: str | Path) -> None:
        self._text += os.fspath(name).encode(errors="surrogatepass")
        self._ends.append(len(self._text))

    def get(self, index: int) -> str | None:
        if not 0 <= index < len(self):
            return None
        start = self._ends[index - 1] if index else 0
        return self._text[start : self._ends[index]].decode(errors="surrogatepass")

    @property
    def size(self) -> int:
        """In bytes."""
        return len(self._text) + self._ends.itemsize * len(self._ends)

    def __len__(self) -> int:
        return len(self._ends)

    def __iter__(self) -> Iterator[str]:
        for start, end in pairwise(chain([0], self._ends)):
            yield self._text[start:end].decode(errors="surrogatepass")


class PackedPaths:
    def __init__(self, paths: Iterable[str | Path] = ()) -> None:
        self.names = PackedNames(paths)

    @property
    def first(self) -> Path:
        return next(iter(self))

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Path]:
        return map(Path, self.names)
