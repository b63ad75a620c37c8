"""A data file as text, whatever its compression, byte-order mark, encoding and line ends."""

import sys
import tempfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, cast

from tiercel import _engine
from tiercel.dataset.extents import extend
from tiercel.dataset.records import SURROGATE, Broken
from tiercel.dataset.rows import MOST_RECORD_CHARS, SMALL_CHARS, TOO_LONG, Place, Reading
from tiercel.errors import UserError
from tiercel.files.decoding import NOT_TEXT, open_text
from tiercel.memory import needs
from tiercel.memory.needs import MIB, Need

GZIP_MAGIC = b"\x1f\x8b"
ZSTD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # The second is how pzstd starts.
BLOCKS_PER_CHECK = 16

RecordNeed = Callable[[needs.Extent, object], Need]


class ByteFile:
    """The content of a file, unpacked. Its first bytes tell whether it is compressed."""

    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        self.path = path
        self._damage: tuple[type[Exception], ...] = (EOFError, zlib.error)
        with self.explaining_errors():
            self.raw = cleanup.enter_context(path.open("rb"))
            self.stream: Any = self.raw
            start = self.raw.peek(4)
            if start.startswith(GZIP_MAGIC):
                import gzip

                self._damage += (gzip.BadGzipFile,)
                self.stream = cleanup.enter_context(gzip.open(self.raw))  # noqa: SIM115
            elif start.startswith(ZSTD_MAGICS):
                if sys.version_info >= (3, 14):
                    from compression import zstd
                else:
                    from backports import zstd

                self._damage += (zstd.ZstdError,)
                self.stream = cleanup.enter_context(zstd.open(self.raw))

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self.explain(error) from None

    def explain(self, error: Exception) -> Exception:
        if isinstance(error, self._damage):
            return UserError(f"{self.path} cannot be unpacked: {error}. Copy or compress it again.")
        if isinstance(error, OSError):
            return UserError(f"cannot read {self.path}: {error.strerror}. Check its permissions.")
        return error


def seekable(file: ByteFile, reading: Reading, cleanup: ExitStack) -> IO[bytes]:
    """The file itself, or else an unpacked copy of it."""
    if file.stream is file.raw and file.raw.seekable():
        return cast(IO[bytes], file.raw)
    with file.explaining_errors():
        copy = cleanup.enter_context(tempfile.TemporaryFile(dir=reading.scratch))  # noqa: SIM115
        opened = Path(f"/proc/self/fd/{copy.fileno()}")
        if is_in_ram := reading.budget.count_file(opened):
            cleanup.callback(reading.budget.forget_file, opened)
        while block := file.stream.read(MIB):
            if is_in_ram:
                reading.budget.admit(needs.ram_file(len(block), reading.scratch))
            copy.write(block)
    copy.seek(0)
    return copy


class TextFile:
    """Reads bounded pieces of text. Bad bytes become surrogates, which `check` finds."""

    def __init__(self, path: Path, reading: Reading, cleanup: ExitStack) -> None:
        self.path = path
        self.line = 0
        """Of the last `read_line`."""
        self._reading = reading
        self._bytes = ByteFile(path, cleanup)
        self._unreported_chars = 0
        with self._bytes.explaining_errors():
            self._text = cleanup.enter_context(open_text(self._bytes.stream, "surrogateescape"))

    def read_block(self, chars: int = SMALL_CHARS, to_line_end: bool = False) -> str:
        """Empty at the end of the file."""
        try:
            block = self._text.readline(chars) if to_line_end else self._text.read(chars)
        except UnicodeError:
            raise UserError(f"{self.path}: {NOT_TEXT}") from None
        except Exception as error:
            raise self._bytes.explain(error) from None
        self._unreported_chars += len(block)
        if self._unreported_chars >= SMALL_CHARS:
            self._unreported_chars = 0
            self._reading.reached(self._bytes.raw.tell() if self._bytes.raw.seekable() else 0)
        return block

    def read_line(self, start: str = "", need: RecordNeed = needs.record) -> str:
        """The line that begins with `start`. One that is too long is Broken, and left behind."""
        self.line += 1
        block = start or self.read_block(to_line_end=True)
        if block.endswith("\n") or not block:
            return block
        blocks = self._rest_of_line(block)
        try:
            return self.gather(blocks, Place(self.path, self.line), need)
        except Broken:
            if self._reading.skips_broken:
                deque(blocks, maxlen=0)
            raise

    def _rest_of_line(self, block: str) -> Iterator[str]:
        yield block
        while not block.endswith("\n") and (block := self.read_block(to_line_end=True)):
            yield block

    def gather(self, blocks: Iterable[str], place: Place, need: RecordNeed = needs.record) -> str:
        """Joins a record's text. If there is no room for it, it is still measured to its end."""
        budget, extent = self._reading.budget, needs.Extent()
        held: list[str] | None = []
        for block in blocks:
            if extend(extent, block).chars > MOST_RECORD_CHARS:
                raise Broken(TOO_LONG)
            if held is not None:
                held.append(block)
                if len(held) % BLOCKS_PER_CHECK == 0:
                    rest = need(extent, place).less(extent.chars)
                    held = held if budget.has_room(rest) else None
        if held is None:
            raise budget.shortage(need(extent, place))
        if extent.chars <= SMALL_CHARS:
            return "".join(held)
        budget.admit(need(extent, place).less(extent.chars))
        text = "".join(held)
        held.clear()
        _engine.return_free_memory()
        return text

    def find_fault(self, text: str) -> tuple[int, Broken] | None:
        """The first sign that the file is not text, and the number of line ends before it."""
        if (at := text.find("\0")) >= 0:
            return text.count("\n", 0, at), Broken(
                "there is a NUL character, so the file is probably not text. Export it as plain "
                "text, or remove the NULs."
            )
        if not text.isascii() and (bad := SURROGATE.search(text)):
            return text.count("\n", 0, bad.start()), Broken(NOT_TEXT)
        return None

    def check(self, text: str) -> None:
        if fault := self.find_fault(text):
            raise fault[1]
