"""Keeps credentials out of what botocore raises and logs."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from botocore import exceptions

from tiercel.errors import UserError

Result = TypeVar("Result")

# These name only profiles, settings and files. Others may quote a server or a process.
PLAIN_ERRORS = (
    exceptions.ConfigParseError,
    exceptions.InvalidConfigError,
    exceptions.InvalidRegionError,
    exceptions.InvalidS3AddressingStyleError,
    exceptions.MissingDependencyException,
    exceptions.PartialCredentialsError,
    exceptions.ProfileNotFound,
    exceptions.UnknownCredentialError,
)

_state = threading.local()


def discreetly(work: Callable[[], Result], failure: str) -> Result:
    """Runs botocore with its logs muted on this thread. Any error becomes a harmless UserError."""
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("botocore"):
            logging.getLogger(name).addFilter(_is_from_other_code)
    _state.is_muted = True
    try:
        return work()
    except UserError as error:
        message = str(error)
    except Exception as error:
        message = _explain(error, failure)
    finally:
        _state.is_muted = False
    # Outside the handlers, so that no traceback leads to the first error.
    raise UserError(message)


def _is_from_other_code(_record: logging.LogRecord) -> bool:
    return not getattr(_state, "is_muted", False)


def _explain(error: Exception, failure: str) -> str:
    if isinstance(error, PLAIN_ERRORS):
        return f"{failure}: {str(error).rstrip('.')}. Check the AWS variables and profile."
    if isinstance(error, exceptions.SSOError | exceptions.TokenRetrievalError):
        return f"{failure}: the single sign-on has ended. Run `aws sso login`."
    if isinstance(error, exceptions.ClientError):
        code = str(error.response.get("Error", {}).get("Code"))
        code = code if code.isalpha() else "an error"
        return f"{failure}: {error.operation_name} answered {code}. Check the profile and its role."
    if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        return f"{failure}: the service that issues them does not answer. Check the network."
    return (
        f"{failure} ({type(error).__name__}). The details may hold secrets, so they are not shown. "
        "Run `aws sts get-caller-identity`, or the profile's credential_process, to see them."
    )
