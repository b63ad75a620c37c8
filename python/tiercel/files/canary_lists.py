"""Where the secrets of `--canaries` are kept: never in the model's folder, which people upload.

That folder and its checkpoints hold only an id. The list lies beside the folder and in the user's
data folder, so it outlives both a move of the model and a container's home. No cache would do.
"""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tiercel.errors import UserError
from tiercel.files import scratch

ID_NAME = "canaries.id"
LIST_NAME = "canaries.json"
"""A model of an earlier release has its list under this name, and no id."""
BESIDE_NAME = ".tiercel-canaries"
ID_DIGITS = 16
PUBLIC_KEY = 0
"""That of a list that has none. Its secrets follow from the seed and the data alone."""


class LostListError(UserError):
    pass


def users_key() -> int:
    """Drawn once, so that the same command plants the same secrets for this user alone."""
    drawn = f"{secrets.randbits(64):016x}"
    with suppress(OSError, ValueError, UserError):
        if not (file := _users_folder() / "key").exists():
            _write(_made_private(file.parent) / file.name, drawn)
        return int(file.read_text(), 16)
    return int(drawn, 16)


def key_of(model_files: Path) -> int | None:
    """Of the canaries that a model or a checkpoint was trained on, if it was."""
    if (file := find(model_files)) is None:
        return None
    if file.name == LIST_NAME:
        return PUBLIC_KEY
    return int(json.loads(file.read_bytes())["key"], 16)


def keep(listed: str, key: int, out: Path) -> tuple[str, list[Path]]:
    """Returns the list's id, and the files that now hold it."""
    text = json.dumps(json.loads(listed) | {"key": f"{key:016x}"}, indent=2) + "\n"
    name = _id_of(text.encode())
    files = []
    for folder in (_folder_beside(out), _users_folder()):
        with suppress(OSError, UserError):
            _write(file := _made_private(folder) / f"{name}.json", text)
            files.append(file)
    if not files:
        raise UserError(
            f"the list of canaries cannot be written to {_folder_beside(out)} or {_users_folder()},"
            " and must not lie in --out. Set XDG_DATA_HOME to a folder that you can write to."
        )
    return name, files


def scratch_folder(out: Path) -> Path | None:
    """A private place on `out`'s disk, if there is one, for the tokens that spell the secrets."""
    beside = _folder_beside(out)
    with suppress(OSError):
        if not os.path.ismount(out.resolve()) and os.access(_made_private(beside), os.W_OK):
            return beside
    return None


def require_none_in(out: Path) -> None:
    """A folder that held a run's `--out` may become a model's later."""
    if listed := next(out.glob(f"{BESIDE_NAME}/*.json"), None):
        raise UserError(
            f"{listed.parent} holds the secrets of canaries, which would be uploaded with the "
            f"model. Move it up into {out.resolve().parent}, or choose another --out."
        )


def find(model_files: Path) -> Path | None:
    """None if the model has no canaries. Raises LostListError if it has, and the list is gone."""
    if not (model_files / ID_NAME).is_file():
        return file if os.path.lexists(file := model_files / LIST_NAME) else None
    with (model_files / ID_NAME).open(errors="replace") as stream:
        name = stream.read(ID_DIGITS)
    if not re.fullmatch("[0-9a-f]+", name):
        raise LostListError(f"{model_files / ID_NAME} is damaged. Restore it from a copy.")
    above = (parent / BESIDE_NAME for parent in model_files.resolve().parents)
    for folder in (*above, _users_folder()):
        with suppress(OSError):
            if (file := folder / f"{name}.json").is_file() and _id_of(file.read_bytes()) == name:
                return file
    raise LostListError(
        f"{model_files} was trained with canaries, whose list {name}.json is not here. Copy it "
        f"into {_users_folder()}, from {BESIDE_NAME} beside that run's --out or from "
        "~/.local/share/tiercel/canaries where it ran."
    )


def for_audit(given: Path | None, model: Path, warn: Callable[[str], None]) -> Path | None:
    """Anyone may audit a published model, so a list that is missing only draws a warning."""
    if given is not None:
        return (find(given.parent) or given) if given.name == ID_NAME else given
    try:
        return find(model)
    except LostListError as lost:
        warn(f"{lost} This audit goes without the canaries.")
        return None


def _id_of(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:ID_DIGITS]


def _users_folder() -> Path:
    data = os.environ.get("XDG_DATA_HOME", "")
    return Path(
        data if os.path.isabs(data) else os.path.expanduser("~/.local/share"), "tiercel", "canaries"
    )


def _folder_beside(out: Path) -> Path:
    """`out` may lie in another model's folder."""
    parents = out.resolve().parents
    outside = (parent for parent in parents if not any(parent.glob("*.safetensors")))
    return next(outside, Path("/")) / BESIDE_NAME


def _made_private(folder: Path) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} is another user's")
    (folder / ".gitignore").write_text("*\n")
    return folder


def _write(file: Path, text: str) -> None:
    with scratch.token_file(file.parent) as draft, draft.open("w") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
        draft.replace(file)
