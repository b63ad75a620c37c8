"""The token file's place, and its removal however a run ends."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tiercel.errors import UserError

TOKEN_FILE_PREFIX = ".tiercel-tokens-"


@contextmanager
def token_file(out: Path) -> Iterator[Path]:
    """An empty private file in `out`, which every host of a job can see and which is no RAM disk.

    Folders made for it are removed again if nothing else was put in them.
    """
    with ExitStack() as cleanup:
        try:
            while (path := _claim_file(out, cleanup)) is None:
                pass
        except OSError as error:
            raise UserError(
                f"cannot write in {out}: {error.strerror}. Choose another --out."
            ) from None
        yield path


def _claim_file(out: Path, cleanup: ExitStack) -> Path | None:
    """None if another command took the new file for an abandoned one, before it was locked."""
    for folder in reversed([out, *out.parents]):
        if not folder.exists():
            folder.mkdir(exist_ok=True)
            cleanup.callback(_remove_if_empty, folder)
    _remove_abandoned(out)
    descriptor, name = tempfile.mkstemp(prefix=TOKEN_FILE_PREFIX, dir=out)
    cleanup.callback(os.close, descriptor)
    cleanup.callback(Path(name).unlink, missing_ok=True)
    with suppress(OSError):  # Some shared file systems have no locks.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return Path(name) if os.path.exists(name) else None


def remove_if_scratch(tokens: Path) -> None:
    """A prepared set is the user's, and stays."""
    if tokens.name.startswith(TOKEN_FILE_PREFIX):
        tokens.unlink(missing_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _remove_abandoned(out: Path) -> None:
    """A killed run leaves its token file, but not its lock."""
    for path in out.glob(TOKEN_FILE_PREFIX + "*"):
        with suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
