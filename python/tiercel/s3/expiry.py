"""Ends a run with a checkpoint before credentials that cannot be renewed run out."""

import os
import time
from collections.abc import Callable
from datetime import UTC, datetime

from tiercel import _engine
from tiercel.errors import UserError
from tiercel.options import Options


def before_credentials_expire(
    deadline: float | None, options: Options, warn: Callable[[str], None]
) -> float | None:
    """`deadline`, or the time after which the S3 paths are out of reach, if that is sooner."""
    expiry = _exported_expiry()
    if expiry is None or expiry <= time.time() or (deadline is not None and deadline <= expiry):
        return deadline
    if options.save_every == 0 or all(map(_works_without_environment, options.offload or [])):
        return deadline
    warn(
        "the S3 credentials in the environment expire at "
        f"{datetime.fromtimestamp(expiry, UTC):%Y-%m-%d %H:%M} UTC, and no profile or role can "
        "take over. If the run lasts that long, it saves a checkpoint and stops, for --resume with "
        "fresh ones. To avoid that, set AWS_PROFILE in their place."
    )
    return expiry


def _exported_expiry() -> float | None:
    if not os.environ.get("AWS_ACCESS_KEY_ID"):
        return None
    try:
        return datetime.fromisoformat(os.environ.get("AWS_CREDENTIAL_EXPIRATION", "")).timestamp()
    except ValueError:
        return None


def _works_without_environment(path: str) -> bool:
    if _engine.offload_folder(path) is not None:
        return True
    from tiercel.s3.connection import skips_environment

    token = skips_environment.set(True)
    try:
        _engine.check_offload_path(path)
    except UserError:
        return False
    finally:
        skips_environment.reset(token)
    return True
