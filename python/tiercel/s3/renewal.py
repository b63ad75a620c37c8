"""Keeps the engine's keyring fresh.

A thread of Python's does this, so no thread of the engine ever waits for the GIL.
"""

import os
import select
import threading
import time

from tiercel._engine import S3Keyring
from tiercel.errors import UserError
from tiercel.s3.credentials import Credentials, Keys

PERIOD_SECONDS = 60
LONGEST_GAP_SECONDS = 30
# A paused run tries again sooner than this, so a later refusal has a new cause.
STREAK_SECONDS = 10

ADVICE = "Renew the credentials of the profile or role, and check what they allow."
ADVICE_FOR_EXPORTED = (
    "Temporary credentials in the environment cannot be renewed. A running job tries your profile "
    "next: put fresh ones in ~/.aws/credentials, or run `aws sso login` if the profile uses that."
)


class Renewal:
    """Goes on until the engine has dropped the keyring."""

    def __init__(self, keyring: S3Keyring, credentials: Credentials) -> None:
        self._keyring = keyring
        self._credentials = credentials
        self._were_exported = credentials.are_exported
        self._advice = ADVICE_FOR_EXPORTED if self._were_exported else ADVICE

    def start(self) -> None:
        self._keyring.renew(*self._credentials.first_keys)
        self._keyring.advise(self._advice)
        refusals, reports = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        self._keyring.report_refusals_to(reports)
        threading.Thread(
            target=self._serve, args=[refusals], name="tiercel-s3", daemon=True
        ).start()

    def _serve(self, refusals: int) -> None:
        poll = select.poll()
        poll.register(refusals, select.POLLIN)
        streak_began = time.monotonic()
        while self._keyring.is_in_use():
            idle_since = time.monotonic()
            were_refused = bool(poll.poll(1000 * PERIOD_SECONDS))
            if were_refused and not os.read(refusals, 2**16):
                break
            if not were_refused or time.monotonic() - idle_since > STREAK_SECONDS:
                streak_began = time.monotonic()
            try:
                self._keyring.renew(*self._next_keys(were_refused))
                self._keyring.advise(self._advice)
            except UserError as error:
                if not self._were_exported:
                    self._keyring.advise(f"Renewing the credentials failed: {error}")
            # New credentials that are refused too are not asked for in a tight loop.
            time.sleep(min((time.monotonic() - streak_began) / 2, LONGEST_GAP_SECONDS))
        os.close(refusals)

    def _next_keys(self, were_refused: bool) -> Keys:
        if not (were_refused or self._credentials.are_in_a_file):
            try:
                return self._credentials.keys()
            except UserError:
                pass  # Their source may have been replaced in the files.
        skips_environment = self._credentials.skips_environment
        if self._were_exported and (were_refused or not skips_environment):
            # The environment and the rest of the chain take turns, until one is accepted.
            try:
                return self._find(not skips_environment)
            except UserError:
                pass
        return self._find(skips_environment)

    def _find(self, skips_environment: bool) -> Keys:
        self._credentials = Credentials(skips_environment)
        return self._credentials.first_keys
