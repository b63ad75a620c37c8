"""A botocore session, and the endpoint that it would use for a bucket."""

import os
from typing import Any, NamedTuple

import botocore.session
from botocore import UNSIGNED
from botocore.config import Config

from tiercel.errors import UserError

DEFAULT_REGION = "us-east-1"


class Endpoint(NamedTuple):
    bucket_url: str
    region: str
    """The one that requests are signed for."""
    ca_bundle: str


class _Addressed(Exception):
    """Stops a request once botocore has worked out where it would go."""


def new_session() -> Any:
    """Each one reads the profile files anew."""
    session = botocore.session.Session()
    # The AWS command line and most SDKs read this variable, and botocore does not.
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    session.set_config_variable("region", region or DEFAULT_REGION)  # A role needs one too.
    if ca_bundle := session.get_config_variable("ca_bundle"):
        session.set_config_variable("ca_bundle", os.path.expanduser(ca_bundle))
    return session


def find_endpoint(bucket: str, region: str) -> Endpoint:
    """Sends nothing. An empty `region` stands for the configured one."""
    session = new_session()
    region = region or session.get_config_variable("region")
    try:
        client = session.create_client("s3", region, config=Config(signature_version=UNSIGNED))
    except ValueError as error:
        if type(error) is not ValueError:
            raise
        raise UserError(
            "the S3 endpoint is not a URL, or has an underscore in its host. Set AWS_ENDPOINT_URL "
            "to one such as https://host:9000."
        ) from None

    def stop(params: dict[str, Any], **_: object) -> None:
        raise _Addressed(params["url"], params["context"].get("signing", {}).get("region"))

    client.meta.events.register("before-call.s3", stop)
    try:
        client.head_bucket(Bucket=bucket)
    except _Addressed as addressed:
        url, signing_region = addressed.args
    return Endpoint(url, signing_region or region, session.get_config_variable("ca_bundle") or "")
