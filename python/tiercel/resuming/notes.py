"""What a run must remember but not publish: small files in the user's own cache.

Without a cache, or once it is cleared, a run still resumes.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from tiercel import _engine


def write(key: str, note: dict[str, Any]) -> None:
    with suppress(OSError):
        _file(key).write_text(json.dumps(note))


def read(key: str) -> dict[str, Any]:
    """Empty if there is none."""
    with suppress(OSError, ValueError):
        return dict(json.loads(_file(key).read_bytes()))
    return {}


def remove(key: str) -> None:
    with suppress(OSError):
        _file(key).unlink()


def _file(key: str) -> Path:
    if (cache := _engine.cache_folder()) is None:
        raise FileNotFoundError("this user has no cache")
    folder = cache / "runs"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} is another user's")
    return folder / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.json"
