"""botocore's chain of credentials."""

import os
from typing import Any

from botocore.loaders import create_loader

from tiercel.errors import UserError
from tiercel.s3.secrecy import discreetly
from tiercel.s3.session import new_session

Keys = tuple[str, str, str]
"""The access key's id, the secret, and the session token or an empty string."""

FILE_METHODS = ("shared-credentials-file", "config-file")
FAILURE = "cannot get the S3 credentials"

# Otherwise each session would parse AWS's tables anew, in mid-run and outside the memory's plan.
_loader = create_loader()


class Credentials:
    """What the chain gives now. Every error is a UserError that holds no secret."""

    def __init__(self, skips_environment: bool = False) -> None:
        self.skips_environment = skips_environment
        self._found = discreetly(self._find, FAILURE)
        self.first_keys = self.keys()

    def keys(self) -> Keys:
        """botocore renews those that are about to expire."""
        return discreetly(self._freeze, FAILURE)

    @property
    def are_in_a_file(self) -> bool:
        return self._found.method in FILE_METHODS

    @property
    def are_exported(self) -> bool:
        """Whether they are temporary ones in the environment, where nobody can replace them."""
        return self._found.method == "env" and bool(self.first_keys[2])

    def _find(self) -> Any:
        session = new_session()
        session.register_component("data_loader", _loader)
        if self.skips_environment:
            session.get_component("credential_provider").remove("env")
        if self.skips_environment or not os.environ.get("AWS_ACCESS_KEY_ID"):
            _refuse_mfa(session)
        found = session.get_credentials()
        if found is None:
            raise UserError(
                "no S3 credentials were found. Set AWS_PROFILE, or both AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or run `aws configure`."
            )
        return found

    def _freeze(self) -> Keys:
        try:
            frozen = self._found.get_frozen_credentials()
        except RuntimeError:  # As botocore reports expired ones.
            raise UserError(
                "the S3 credentials in the environment have expired. Unset them, so that your "
                "profile or role is used, or export fresh ones."
                if self._found.method == "env"
                else "the S3 credentials have expired, and so have those that replace them. Check "
                "this machine's clock, and the profile."
            ) from None
        keys = frozen.access_key or "", frozen.secret_key or "", frozen.token or ""
        if not (keys[0] and keys[1] and "".join(keys).isprintable()):
            raise UserError(
                "the S3 credentials are empty, or hold a line break or control character. Copy "
                "them again."
            )
        return keys


def _refuse_mfa(session: Any) -> None:
    """botocore would ask for a code on the terminal at each renewal."""
    profiles = session.full_config["profiles"]
    name = session.get_config_variable("profile") or "default"
    for _ in profiles:
        profile = profiles.get(name, {})
        if "role_arn" not in profile:
            return
        if "mfa_serial" in profile:
            raise UserError(
                f"the AWS profile '{name}' asks for an MFA code at each renewal, which a run "
                "cannot give. Use a profile without mfa_serial, such as one whose "
                "credential_process keeps a session."
            )
        name = profile.get("source_profile")
