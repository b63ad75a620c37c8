"""The options that name places, or suit one machine.

A checkpoint holds only a random key to them. So it gives away no path, and one from a stranger
leads nowhere.
"""

import glob
import os
from pathlib import Path
from typing import Any

from tiercel import _engine
from tiercel.errors import UserError
from tiercel.options import Options
from tiercel.resuming import notes
from tiercel.resuming.kinds import MACHINE, PLACES


def keep(options: Options) -> dict[str, object] | None:
    """Returns what the checkpoint holds in their place."""
    given = {name: value for name, value in options.as_dict().items() if name in MACHINE}
    if options.eval_data:
        given["eval_data"] = [_anchored(name, is_pattern=True) for name in options.eval_data]
    if options.offload:
        given["offload"] = [_anchored(name) for name in options.offload if not _has_login(name)]
    if not given:
        return None
    key = os.urandom(16).hex()
    notes.write(key, {"options": given, "machine": _machine()})
    return {"key": key, "names": sorted(given)}


def recall(kept: Any) -> tuple[dict[str, Any], list[str]]:
    """The options that hold here, and the names of the others."""
    if not isinstance(kept, dict):
        return {}, []
    note = notes.read(str(kept.get("key")))
    stored = note.get("options", {})
    usable = {name for name in MACHINE if note.get("machine") == _machine()}
    if all(map(_can_hold_scratch, stored.get("offload", []))):
        usable.add("offload")
    if all(os.path.exists(name) or glob.glob(name) for name in stored.get("eval_data", [])):
        usable.add("eval_data")
    found = {name: value for name, value in stored.items() if name in usable and value}
    names = kept["names"] if isinstance(kept.get("names"), list) else []
    return found, [name for name in sorted((MACHINE | PLACES) - found.keys()) if name in names]


def can_start_ranks_of(run: _engine.StoredRun) -> bool:
    """Whether they ran on CPUs, and this host has MPI and a core for each."""
    have_cores = run.device.startswith("CPU") and 1 < run.ranks <= _engine.usable_cores()
    try:
        return have_cores and bool(_engine.mpi_launcher())
    except UserError:
        return False


def _machine() -> list[int]:
    """No host name, since a requeued job or a restarted container gets another."""
    return [_engine.usable_cores(), len(list(Path("/dev").glob("nvidia[0-9]*")))]


def _anchored(name: str, is_pattern: bool = False) -> str:
    if "://" in name or os.path.isabs(name):
        return name
    here = os.getcwd()
    return os.path.join(
        glob.escape(here) if is_pattern and not os.path.exists(name) else here, name
    )


def _has_login(place: str) -> bool:
    return "://" in place and "@" in place


def _can_hold_scratch(place: str) -> bool:
    """A run makes the folder itself, and removes it again."""
    return "://" in place or Path(place.partition(",")[0]).parent.is_dir()
