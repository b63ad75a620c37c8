"""What the engine calls as it opens an s3:// path."""

import gc
from contextvars import ContextVar

from tiercel._engine import S3Keyring
from tiercel.s3.credentials import Credentials
from tiercel.s3.renewal import Renewal
from tiercel.s3.secrecy import discreetly
from tiercel.s3.session import Endpoint, find_endpoint

skips_environment = ContextVar("skips_environment", default=False)


def connect(bucket: str, region: str, keyring: S3Keyring) -> Endpoint:
    """Fills `keyring`, and keeps it fresh for as long as the engine holds it."""
    endpoint = discreetly(lambda: find_endpoint(bucket, region), "cannot read the S3 settings")
    gc.collect()  # The description of S3's API is large, and is held by cycles.
    Renewal(keyring, Credentials(skips_environment.get())).start()
    return endpoint
